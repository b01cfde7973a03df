"""Training a student. The training loop is in train.py."""
