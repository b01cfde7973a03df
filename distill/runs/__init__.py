"""Run directories: their files, checkpoints and provenance, and loading, listing and removing them."""
