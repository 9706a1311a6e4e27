"""Rigid poses as 4 x 4 matrices, and how far one is from another."""

from pathlib import PurePath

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


def centred(pose: np.ndarray, source_centre: np.ndarray, target_centre: np.ndarray) -> np.ndarray:
    """The same motion, for clouds that have had their centres taken off."""
    return make_pose(shift=-target_centre) @ pose @ make_pose(shift=source_centre)


def uncentred(pose: np.ndarray, source_centre: np.ndarray, target_centre: np.ndarray) -> np.ndarray:
    return centred(pose, -source_centre, -target_centre)


def exactly_rigid(pose: np.ndarray) -> np.ndarray:
    """Rounding to single precision leaves a stretch that would be centimetres at map coordinates."""
    return make_pose(Rotation.from_matrix(pose[:3, :3]).as_matrix(), pose[:3, 3])


def checked_pose(values: object) -> np.ndarray:
    """A copy. Its numbers may have been rounded, so it is only nearly rigid."""
    pose = np.array(np.nan if isinstance(values, str | PurePath) else values, float)
    if (
        pose.shape != (4, 4)
        or not np.isfinite(pose).all()
        or not np.allclose(pose[3], [0, 0, 0, 1], atol=1e-6)
    ):
        raise ValueError("a transform must be 4 x 4 numbers, with 0 0 0 1 as the last row")
    if not np.allclose(pose[:3, :3] @ pose[:3, :3].T, np.eye(3), atol=1e-2) or np.linalg.det(pose) < 0:
        raise ValueError("a transform must not scale or mirror")
    return pose


def best_pose(source: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """By least squares, between rows that belong together."""
    here, there = (np.average(own, 0, weights) for own in (source, target))
    left, _, right = np.linalg.svd((target - there).T * (1 if weights is None else weights) @ (source - here))
    rotation = left * (1, 1, np.linalg.det(left @ right)) @ right
    return make_pose(rotation, there - rotation @ here)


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


def move_each(points: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Each point by a pose of its own."""
    return np.einsum("...ij,...j->...i", poses[..., :3, :3], points) + poses[..., :3, 3]
