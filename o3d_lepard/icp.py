"""Robust point-to-plane ICP.

Open3D's builds its tree anew for each call, of which a search makes dozens, and cannot be held to one
thread. small_gicp's weighs each axis apart, which biases it on planes that are not upright.
"""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.spatial.transform import Rotation

from o3d_lepard.poses import make_pose, move
from o3d_lepard.sheet import Sheet, every_nth

_POLISH_POINTS = 600
_POLISH_REACHES = np.maximum(0.8 * 0.85 ** np.arange(16), 0.35)  # in coarse voxels
_DAMPING = 1e-4  # holds a pose still in the directions that the surfaces leave free
_MOST_STRIDE = 8

# As `Sheet.nearest`.
type Nearest = Callable[[np.ndarray, float], tuple[np.ndarray, np.ndarray, np.ndarray]]
# From the rows that found a partner, their heights over it, its normal in the source's frame, and the reach.
type Weigh = Callable[[np.ndarray, np.ndarray, np.ndarray, float], np.ndarray]


def polish_pose(source: Sheet, target: Sheet, pose: np.ndarray, coarse_voxel: float) -> np.ndarray:
    """A quick ICP for a pose that may be a coarse voxel off."""
    if len(source.points) > 2 * len(target.points):  # too few of a whole's probes would land on its part
        return np.linalg.inv(polish_pose(target, source, np.linalg.inv(pose), coarse_voxel))
    own_normals = every_nth(source.normals, _POLISH_POINTS)

    def weigh(rows: np.ndarray, heights: np.ndarray, normals: np.ndarray, reach: float) -> np.ndarray:
        parallel = np.abs(np.vecdot(own_normals[rows], normals)) > 0.7
        return parallel * np.square(1 - np.square(heights / reach))

    points = every_nth(source.points, _POLISH_POINTS)
    return icp(points, target.nearest, pose, _POLISH_REACHES * coarse_voxel, 0.012 * coarse_voxel, weigh)


def icp(
    points: np.ndarray,
    nearest: Nearest,
    pose: np.ndarray,
    reaches: Iterable[float],
    precision: float,
    weigh: Weigh,
) -> np.ndarray:
    """One step for each reach, until a step moves the points by less than `precision`."""
    previous, stride = np.zeros(6), 1.0
    for reach in reaches:
        moved = move(points, pose)
        rows, offsets, normals = nearest(moved, reach)
        if len(rows) < 6:
            break
        arms, centre, radius = lever_arms(moved[rows])
        heights, jacobian = np.vecdot(offsets, normals), plane_jacobian(arms, normals)
        weighted = jacobian.T * weigh(rows, heights, normals @ pose[:3, :3], reach)
        step = np.linalg.solve(weighted @ jacobian + _DAMPING * len(rows) * np.eye(6), -weighted @ heights)
        length = float(np.linalg.norm(step))
        # Rough ground brakes a slide, so steps that keep their direction are lengthened.
        steady = step @ previous > 0.8 * length * np.linalg.norm(previous)
        stride = max(1, min(2 * stride, _MOST_STRIDE, reach / 2 / length)) if steady else 1
        turn = Rotation.from_rotvec(stride * step[:3] / radius).as_matrix()
        pose, previous = make_pose(turn, centre + stride * step[3:] - turn @ centre) @ pose, step
        if length < precision:
            break
    return pose


def lever_arms(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The points about their centre and in units of their radius, which makes turns and shifts comparable."""
    centre = points.mean(0)
    arms = points - centre
    radius = float(np.linalg.norm(arms)) / len(arms) ** 0.5
    return arms / radius, centre, radius


def plane_jacobian(arms: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """N x 6: how each point's height over its plane follows a small turn and shift."""
    return np.concatenate([np.cross(arms, normals), normals], axis=1)
