"""Run configuration: recipes, the student architecture that they select, and the stored run config."""
