"""Exporting students as files that load without loopclip. Start at export.py."""
