"""A cloud's surface, free of its offset, density and strays, and the voxel sizes that suit it."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from o3d_lepard.poses import random_rotation
from o3d_lepard.voxels import cell_labels, thin

_SAMPLE = 1024  # points that the centre and the radius are read from
VOXELS_PER_RADIUS = 40
_ENOUGH_POINTS = 6000
_LEVEL_STEP = 1.9  # about the ratio of the network's voxel sizes, so that the counts predict its levels'
MOST_KEPT = 0.7  # each level is sparser than the one before, however sparse the cloud is
_LEAST_RADIUS = 0.4  # in coarse voxels

type VoxelSizes = tuple[float, ...]


@cache
def grid_rotation(grid: int) -> np.ndarray:
    """The orientation of a numbered voxel grid. None is upright, where a floor could split between cells."""
    return random_rotation(np.random.default_rng(grid))


class Surface:
    """Evenly thinned `points`, relative to `centre`, from finite N x 3 points that do not all coincide."""

    def __init__(self, points: np.ndarray, voxel: float | None = None) -> None:
        """By default the voxel size suits the cloud's own size."""
        self.centre, self.radius = _centre_and_radius(points)
        rotation = grid_rotation(0)
        turned = (rotation.T @ (points - self.centre).T).T
        thinned, self.voxel = (thin(turned, voxel), voxel) if voxel else _first_thinning(turned, self.radius)
        thinned = _without_strays(thinned, self.radius)
        self.points = thinned @ rotation.T
        self._log_counts, self._log_voxels = _count_by_voxel(thinned, self.voxel)

    def count_at(self, voxel: float) -> float:
        """About how many cells of that size the surface touches, however sparse its points are."""
        densest = int(
            np.searchsorted(-self._log_counts, np.log(2) - self._log_counts[0]).clip(
                max=len(self._log_counts) - 1
            )
        )
        finer = 2 * max(0, self._log_voxels[densest] - np.log(voxel))
        return float(
            np.exp(np.interp(np.log(voxel), self._log_voxels[densest:], self._log_counts[densest:]) + finer)
        )

    def fill_at(self, voxel: float) -> float:
        """The share of those cells that hold a point."""
        return min(1.0, len(self.points) / self.count_at(max(voxel, self.voxel)))

    def voxel_for(self, count: float) -> float:
        """The voxel size that leaves about `count` points."""
        return float(np.exp(np.interp(-np.log(count), -self._log_counts, self._log_voxels)))

    def voxels_for(self, budgets: Iterable[float]) -> VoxelSizes:
        count, sizes = float(len(self.points)), []
        for budget in budgets:
            count = min(budget, MOST_KEPT * count)
            sizes.append(self.voxel_for(count))
        return tuple(sizes)


def shared_voxels(surfaces: Iterable[Surface], budgets: Sequence[int], share: float) -> VoxelSizes:
    """One voxel size per level, at which the largest surface just fills a share of the point budgets."""
    own = [surface.voxels_for(share * budget for budget in budgets) for surface in surfaces]
    return tuple(max(sizes) for sizes in zip(*own, strict=True))


def comparable(surfaces: Iterable[Surface], voxels: VoxelSizes) -> bool:
    """False if one surface shrinks to a few points beside the other."""
    return min(surface.radius for surface in surfaces) >= _LEAST_RADIUS * voxels[-1]


def _centre_and_radius(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Medians over distinct points, which neither far strays nor a pile of equal rows can move."""
    rng, size = np.random.default_rng(0), _SAMPLE
    while True:
        sample = points if size >= len(points) else points[rng.integers(len(points), size=size)]
        ordered = sample[np.lexsort(sample.T)]
        distinct = ordered[np.r_[True, (ordered[1:] != ordered[:-1]).any(1)]]
        if len(distinct) >= _SAMPLE // 4 or size >= len(points):
            centre = np.median(distinct, axis=0)
            return centre, float(np.median(np.linalg.norm(distinct - centre, axis=1)))
        size *= 8


def _first_thinning(points: np.ndarray, radius: float) -> tuple[np.ndarray, float]:
    voxel = radius / VOXELS_PER_RADIUS
    thinned = thin(points, voxel)
    # Long thin shapes and far-apart clusters have little area for their radius.
    while len(thinned) < min(_ENOUGH_POINTS, len(points) / 2):
        finer = thin(points, voxel / 2)
        if len(finer) < 1.2 * len(thinned):
            break
        thinned, voxel = finer, voxel / 2
    return thinned, voxel


def _without_strays(points: np.ndarray, radius: float) -> np.ndarray:
    """Drops far points with no company: each would take a coarse voxel of its own from the budget."""
    far = np.flatnonzero(np.einsum("ni,ni->n", points, points) > (2 * radius) ** 2)
    labels = cell_labels(points[far], radius / 2)
    return np.delete(points, far[np.bincount(labels)[labels] < 3], axis=0)


def _count_by_voxel(points: np.ndarray, voxel: float) -> tuple[np.ndarray, np.ndarray]:
    """Logarithms of the point count and the voxel size, over ever coarser thinnings."""
    counts, voxels = [len(points)], [voxel]
    while counts[-1] > 8:  # the eight cells around the centre never merge
        voxels.append(voxels[-1] * _LEVEL_STEP)
        points = thin(points, voxels[-1])
        counts.append(len(points))
    return np.log(counts), np.log(voxels)
