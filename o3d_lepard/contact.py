"""How two surfaces meet under a pose. A wrong pose lays some parts together, and others just beside."""

from typing import NamedTuple

import numpy as np

from o3d_lepard.icp import Sheet, every_nth
from o3d_lepard.poses import move

# Lengths in sheet spacings.
_SEARCH = 4.0
_TOUCH = 1.1
_FLUSH = 0.17
_HOVER = 0.7
_STRAIGHT_ABOVE = 0.8
_PROBES = 1000


class Contact(NamedTuple):
    """Counts of points, on both surfaces together."""

    touching: float
    flush: float  # in the other surface's plane, and parallel to it
    crossing: float  # touching it at a steep angle
    hovering: float  # straight above it, but not on it
    grip: float  # how many of them resist the motion that is resisted least


def measure_contact(source: Sheet, target: Sheet, pose: np.ndarray) -> Contact:
    """`pose` is in the sheets' unit."""
    both_ways = _one_way(source, target, pose), _one_way(target, source, np.linalg.inv(pose))
    return Contact(*np.sum(both_ways, axis=0).tolist())


def _one_way(moving: Sheet, fixed: Sheet, pose: np.ndarray) -> Contact:
    points = move(every_nth(moving.points, _PROBES), pose)
    gaps, nearest = fixed.tree.query(points, distance_upper_bound=_SEARCH)
    near = np.isfinite(gaps)
    points, gaps, nearest = points[near], gaps[near], nearest[near]
    own_normals, normals = every_nth(moving.normals, _PROBES)[near] @ pose[:3, :3].T, fixed.normals[nearest]
    heights = np.abs(np.vecdot(points - fixed.points[nearest], normals))
    cosines = np.abs(np.vecdot(own_normals, normals))
    touching = gaps < _TOUCH
    agreeing = touching & (heights < 2.5 * _FLUSH) & (cosines > 0.8)
    counts = [
        touching.sum(),
        (touching & (heights < _FLUSH) & (cosines > 0.9)).sum(),
        (touching & (cosines < 0.6)).sum(),
        ((heights > _HOVER) & (gaps**2 - heights**2 < _STRAIGHT_ABOVE**2)).sum(),
        _grip(points[agreeing], own_normals[agreeing], normals[agreeing]),
    ]
    return Contact(*np.multiply(counts, len(moving.points) / len(near)))


def _grip(points: np.ndarray, own_normals: np.ndarray, normals: np.ndarray) -> float:
    """The least eigenvalue of point-to-plane ICP's Hessian: 0 on a plane, a sphere or a cylinder.

    Each factor takes its normals from one of the scans, so that their noise does not pass for shape.
    """
    if len(points) < 6:
        return 0.0
    arms = points - points.mean(0)
    arms /= np.sqrt(np.square(arms).sum(1).mean())
    own_normals = own_normals * np.sign(np.vecdot(own_normals, normals))[:, None]
    first, second = (np.c_[np.cross(arms, n), n] for n in (own_normals, normals))
    hessian = first.T @ second
    return max(0.0, float(np.linalg.eigvalsh(hessian + hessian.T)[0]) / 2)
