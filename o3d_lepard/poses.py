"""Rigid poses as 4 x 4 matrices, and how far one is from another."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation


def make_pose(rotation: np.ndarray | None = None, shift: ArrayLike = 0.0) -> np.ndarray:
    pose = np.eye(4)
    if rotation is not None:
        pose[:3, :3] = rotation
    pose[:3, 3] = shift
    return pose


def move(points: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """The points under one pose (N x 3), or under each of a stack of poses (P x N x 3)."""
    return points @ pose[..., :3, :3].mT + pose[..., None, :3, 3]


def rescale(pose: np.ndarray, factor: float) -> np.ndarray:
    """The same motion, for clouds whose coordinates are multiplied by `factor`."""
    scaled = pose.copy()
    scaled[..., :3, 3] *= factor
    return scaled


def exactly_rigid(pose: np.ndarray) -> np.ndarray:
    """Rounding to single precision leaves a stretch that would be centimetres at map coordinates."""
    return make_pose(Rotation.from_matrix(pose[:3, :3]).as_matrix(), pose[:3, 3])


def random_rotation(rng: np.random.Generator) -> np.ndarray:
    return Rotation.from_quat(rng.normal(size=4)).as_matrix()


def rotation_error(pose: np.ndarray, truth: np.ndarray) -> float:
    """The angle between two poses, in degrees."""
    return float(np.degrees(Rotation.from_matrix(truth[:3, :3].T @ pose[:3, :3]).magnitude()))


def rms_gap(points: np.ndarray, pose: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The root mean square distance between where two poses, or stacks of poses, put the points."""
    return np.sqrt(np.square(move(points, pose - other)).sum(-1).mean(-1))


def shift_error(pose: np.ndarray, truth: np.ndarray, point: np.ndarray) -> float:
    """How far apart two poses put one point."""
    return float(rms_gap(point[None], pose, truth))
