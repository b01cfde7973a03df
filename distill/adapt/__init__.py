"""The `adapt` commands, which load a model and train it with a method from `evals.adapt`."""
