"""Commands that apply or evaluate a trained model."""
