"""Linear algebra that both stages use."""

import numpy as np


def solve_orthogonal_procrustes(cross_covariance: np.ndarray) -> np.ndarray:
    """Return the R with orthonormal rows or columns that best aligns XR with Y, given `cross_covariance` = XᵀY."""
    left_vectors, _, right_vectors = np.linalg.svd(cross_covariance, full_matrices=False)
    return left_vectors @ right_vectors
