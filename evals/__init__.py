"""Evaluation and adaptation of any model with open_clip's interface."""
