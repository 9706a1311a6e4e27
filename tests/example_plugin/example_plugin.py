"""A matcher and an estimator for clouds that differ only by a shift."""

import numpy as np
from scipy.spatial import KDTree


def nearest(source, target, voxel):
    gaps, rows = KDTree(target - target.mean(0)).query(source - source.mean(0))
    return np.c_[np.arange(len(source)), rows], np.exp(-gaps / voxel)


def shift(matches, distance):
    pose = np.eye(4)
    pose[:3, 3] = np.median(matches.target - matches.source, axis=0)
    return pose
