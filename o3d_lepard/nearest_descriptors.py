"""Matches descriptors by brute force."""

import numpy as np

_BLOCK = 1 << 18  # distances between descriptors at a time, so that they stay in the cache


def nearest_descriptors(queries: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """For each query (N x D), the row of its nearest choice. In 33 dimensions this beats a tree."""
    centre = choices.mean(0)
    scale = np.abs(choices - centre).max() or 1.0
    queries, choices = (queries - centre) / scale, (choices - centre) / scale
    left = np.c_[queries, np.ones(len(queries))].astype(np.float32)
    right = np.c_[-2 * choices, np.vecdot(choices, choices)].T.astype(np.float32, order="C")
    step = max(64, _BLOCK // len(choices))
    return np.concatenate([(left[at : at + step] @ right).argmin(1) for at in range(0, len(left), step)])
