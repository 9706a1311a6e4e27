"""The final ICP: on cell means, which average the noise, and then on the scans' own points if that gains."""

from functools import partial

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.icp import icp
from o3d_lepard.poses import move
from o3d_lepard.sheet import Sheet, every_nth
from o3d_lepard.voxels import cell_keys

# Lengths in fine voxels.
_SPACING = 0.7
_LEAST_NOISE = 1e-4
_FIRST_POINTS, _FIRST_STEPS, _FIRST_PRECISION = 1000, 10, 0.01
_LAST_POINTS, _LAST_STEPS, _LAST_PRECISION = 6000, 4, 0.005
_OWN_POINTS, _OWN_STEPS, _OWN_PRECISION = 40_000, 8, 0.0005
_MOST_FIXED_POINTS = 300_000
_PROBES = 600
_LEAST_GAIN = 0.6  # the own points' residual over the means'
_KERNEL = 2  # median residuals


def default_distance(fine_voxel: float) -> float:
    return _SPACING * fine_voxel


def refine_pose(
    source: PreparedCloud, target: PreparedCloud, pose: np.ndarray, fine_voxel: float, reach: float
) -> np.ndarray:
    """Between the two centred surfaces."""
    spacing = _SPACING * fine_voxel
    if target.surface.fill_at(spacing) < 0.5 * source.surface.fill_at(spacing):  # too sparse for normals
        return np.linalg.inv(refine_pose(target, source, np.linalg.inv(pose), fine_voxel, reach))
    # Only the overlap is worth normals and neighbour searches.
    own, other, cell = source.surface.points, target.surface.points, 5 * max(fine_voxel, reach)
    own_cells, other_cells = cell_keys(move(own, pose), cell), cell_keys(other, cell)
    shared = np.intersect1d(own_cells, other_cells)
    if not len(shared):
        return pose
    own, sheet = own[np.isin(own_cells, shared)], Sheet(other[np.isin(other_cells, shared)], spacing)
    weigh = partial(_weigh, _LEAST_NOISE * fine_voxel)
    for count, steps, precision in (
        (_FIRST_POINTS, _FIRST_STEPS, _FIRST_PRECISION),
        (max(_LAST_POINTS, len(source.samples) // 10), _LAST_STEPS, _LAST_PRECISION),
    ):
        pose = icp(every_nth(own, count), sheet.nearest, pose, [reach] * steps, precision * fine_voxel, weigh)

    fixed = every_nth(target.samples, _MOST_FIXED_POINTS) - target.surface.centre
    tree = KDTree(fixed, leafsize=32, balanced_tree=False, compact_nodes=False)
    probes = _OwnPoints(source, _PROBES, pose, sheet, tree)
    by_means = _residual(*sheet.nearest(move(every_nth(own, _PROBES), pose), reach))
    if not _residual(*probes.nearest(move(probes.points, pose), reach)) < _LEAST_GAIN * by_means:
        return pose
    exact = _OwnPoints(source, _OWN_POINTS, pose, sheet, tree)
    return icp(exact.points, exact.nearest, pose, [reach] * _OWN_STEPS, _OWN_PRECISION * fine_voxel, weigh)


class _OwnPoints:
    """Some of a cloud's unthinned points on its partner's sheet, with the sheet's normal at each."""

    def __init__(
        self, cloud: PreparedCloud, count: int, pose: np.ndarray, sheet: Sheet, fixed: KDTree
    ) -> None:
        points = every_nth(cloud.samples, count) - cloud.surface.centre
        # A pile of equal rows counts once.
        points = points[np.unique(cell_keys(points, sheet.spacing / 32), return_index=True)[1]]
        near, _, self._normals = sheet.nearest(move(points, pose), 1.5 * sheet.spacing)
        self.points, self._fixed = points[near], fixed

    def nearest(self, moved: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        nearest = self._fixed.query(moved, distance_upper_bound=reach)[1]
        (near,) = np.nonzero(nearest < self._fixed.n)
        return near, moved[near] - self._fixed.data[nearest[near]], self._normals[near]


def _residual(rows: np.ndarray, offsets: np.ndarray, normals: np.ndarray) -> float:
    return float(np.median(np.abs(np.vecdot(offsets, normals)))) if len(rows) else np.inf


def _weigh(
    least: float, rows: np.ndarray, heights: np.ndarray, normals: np.ndarray, reach: float
) -> np.ndarray:
    """The kernel narrows to the scans' own noise."""
    return 1 / (1 + np.square(heights / max(_KERNEL * np.median(np.abs(heights)), least)))
