"""Thinning on a voxel grid, in NumPy, so that training needs no Open3D and prepares clouds the same way."""

import numpy as np

_BITS = 21  # three cell coordinates share one 64-bit key
_REACH = 2 ** (_BITS - 1) - 1


def cell_keys(points: np.ndarray, voxel: float) -> np.ndarray:
    """One integer per point, equal for the points of one cell. The outermost cells take all beyond them."""
    keys = np.zeros(len(points), np.int64)
    for coordinate in points.T:
        cell = coordinate / voxel
        np.floor(cell, out=cell).clip(-_REACH, _REACH, out=cell)
        keys <<= _BITS
        keys += cell.astype(np.int64)
    return keys


def cell_labels(points: np.ndarray, voxel: float) -> np.ndarray:
    """Each point's cell, numbered from 0 without gaps."""
    return np.unique(cell_keys(points, voxel), return_inverse=True)[1]


def thin(points: np.ndarray, voxel: float) -> np.ndarray:
    """The mean of the points in each occupied cell, in the cells' order."""
    labels = cell_labels(points, voxel)
    sums = np.stack([np.bincount(labels, coordinate) for coordinate in points.T])
    return (sums / np.bincount(labels)).T
