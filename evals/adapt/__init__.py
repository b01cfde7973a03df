"""Adaptation of a model with low-rank adapters: few-shot classification, unlearning and visual grounding."""
