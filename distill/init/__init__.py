"""Student initialization: weight copying, structured pruning, weight tying and least-squares fits."""
