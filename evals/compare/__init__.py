"""Comparison of a student with its teacher on the user's own index."""
