"""A covariance estimate for more columns than the cohort's rows can support pairwise."""

import numpy as np
from scipy.linalg import eigh


def regularize_covariance(
    covariance: np.ndarray, blocks: np.ndarray, effective_size: float, max_rank: int
) -> np.ndarray:
    """Return `covariance` (columns, columns) with its entries between different `blocks` (columns,) made low-rank.

    Those entries keep only the principal components of the correlation matrix above the Marchenko-Pastur edge, which
    bounds the eigenvalues of independent columns, with the shrinkage of Gavish and Donoho (2017). The result is a
    low-rank matrix plus the diagonal blocks of a positive definite remainder, so it is positive definite.
    """
    is_same_block = blocks[:, None] == blocks
    if is_same_block.all():
        return covariance
    std, aspect = np.sqrt(covariance.diagonal()), np.sqrt(len(covariance) / effective_size)
    lower_edge, upper_edge = (1 - aspect) ** 2, (1 + aspect) ** 2
    correlation = (covariance / np.outer(std, std)).astype(np.float32)  # halves the time of the decomposition
    eigenvalues, eigenvectors = eigh(correlation, subset_by_value=(upper_edge, np.inf))
    eigenvalues, eigenvectors = eigenvalues[-max_rank:], eigenvectors[:, -max_rank:]
    loadings = std[:, None] * eigenvectors * ((eigenvalues - upper_edge) * (eigenvalues - lower_edge)).clip(0) ** 0.25
    return np.where(is_same_block, covariance, loadings @ loadings.T)
