"""A part within a much larger whole: the part sets the voxels, and the whole is cut into tiles."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.surface import Surface, VoxelSizes, shared_voxels

_PART_SHARE = 0.4  # of the budgets: the least that the smaller cloud gets
_MOST_BUDGETS = 12  # that the whole may fill
_HOPELESS_RATIO = 150  # of areas; beyond it the units are more likely at fault
_SHARPNESS = 0.6  # the whole's first thinning, in fine voxels
_CORE = 0.4  # of a tile's points: those that count as covered by it
_UNTILED = 1.25  # tile sizes


def area_ratio(source: Surface, target: Surface) -> float:
    """Roughly the source's over the target's, counted in cells that suit the smaller one."""
    voxel = min(source.voxel_for(150), target.voxel_for(150))
    return source.count_at(voxel) / target.count_at(voxel)


def _is_part_and_whole(source: Surface, target: Surface) -> bool:
    return 1 / _PART_SHARE < max(ratio := area_ratio(source, target), 1 / ratio) < _HOPELESS_RATIO


def pair_voxels(source: Surface, target: Surface, budgets: Sequence[int], share: float) -> VoxelSizes:
    """As `shared_voxels`, unless those would leave the smaller surface too few points."""
    usual = shared_voxels([source, target], budgets, share)
    if not _is_part_and_whole(source, target):
        return usual
    part, whole = (source, target) if area_ratio(source, target) < 1 else (target, source)
    own = part.voxels_for(_PART_SHARE * share * budget for budget in budgets)
    least = whole.voxels_for(_MOST_BUDGETS * share * budget for budget in budgets)
    return min(usual, tuple(np.maximum(own, least).tolist()), key=lambda voxels: voxels[-1])


def sharpen_whole(source: PreparedCloud, target: PreparedCloud, budget: int) -> tuple[PreparedCloud, ...]:
    """A whole was thinned to suit its own size, which may be too coarse for its part's fine `budget`."""
    if not _is_part_and_whole(source.surface, target.surface):
        return source, target
    if (ratio := area_ratio(source.surface, target.surface)) > 1:
        return sharpen_whole(target, source, budget)[::-1]
    (fine_voxel,) = source.surface.voxels_for([min(_PART_SHARE, _MOST_BUDGETS * ratio) * budget])
    return source, target.sharpened(_SHARPNESS * fine_voxel)


def tiles(points: np.ndarray, size: int) -> Iterator[np.ndarray | slice]:
    """Rows of balls of `size` points, such that every point lies well inside one of them."""
    if len(points) <= _UNTILED * size:
        yield slice(None)
        return
    left = np.ones(len(points), bool)
    outwardness = np.linalg.norm(points - points.mean(0), axis=1)
    while left.any():
        # From the rim inwards, each about the middle of what is still uncovered there.
        seed = np.flatnonzero(left)[outwardness[left].argmax()]
        near = _nearest_first(points, points[seed])[: int(_CORE * size)]
        order = _nearest_first(points, points[near[left[near]]].mean(0))
        left[order[: int(_CORE * size)]] = left[seed] = False
        yield np.sort(order[:size])


def tile_around(points: np.ndarray, partner: np.ndarray, size: int) -> np.ndarray | slice:
    """The rows of the one tile that holds an aligned `partner`."""
    if len(points) <= _UNTILED * size:
        return slice(None)
    return np.sort(np.argsort(KDTree(partner).query(points)[0], kind="stable")[:size])


def _nearest_first(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.argsort(np.square(points - centre).sum(1), kind="stable")
