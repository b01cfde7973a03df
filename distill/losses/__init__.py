"""Distillation losses: the built-in terms, their presets, and custom terms."""
