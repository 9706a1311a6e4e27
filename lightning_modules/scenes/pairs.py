"""Overlapping pairs among the scans of generated scenes."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.objects import scan_object
from o3d_lepard.lightning_modules.scenes.rooms import scan_room
from o3d_lepard.lightning_modules.scenes.streets import scan_street
from o3d_lepard.surface import grid_rotation
from o3d_lepard.voxels import cell_keys

SCENES = {"room": scan_room, "street": scan_street, "object": scan_object}

_FEWEST_POINTS = 1500
_LEAST_OVERLAP = 0.1
_LEAST_AREA_RATIO = 0.08
_SPARSE_SHARE = 0.15  # of the pairs that overlap well


class ScanPair(NamedTuple):
    """Both scans lie in the scene's frame, so a source point is where it belongs unless it has `moved`."""

    source: np.ndarray
    target: np.ndarray
    overlap: float  # the share of the smaller scan's area that the other one sees; NaN if unknown
    moved: np.ndarray | None = None  # for a shape that bends, where each source point has gone
    regions: tuple[np.ndarray, np.ndarray] | None = None  # for a generated body, each scan's anatomy


type PairSource = Callable[[np.random.Generator], Iterator[ScanPair]]


def scene_pairs(rng: np.random.Generator, scene: str, most: int = 8) -> list[ScanPair]:
    """Up to `most` pairs from one new scene. Easy pairs teach little, so few of them are taken."""
    dice = Dice(rng)
    scans = [scan for scan in SCENES[scene](dice) if len(scan) >= _FEWEST_POINTS]
    if len(scans) < 2:
        return []
    voxel = float(np.median([scan.std(0).max() for scan in scans])) / 9
    cells = [np.unique(cell_keys(scan @ grid_rotation(0), voxel)) for scan in scans]
    pairs = []
    for indices in rng.permutation(list(combinations(range(len(scans)), 2))):
        a, b = rng.permutation(indices)
        smaller, larger = sorted([len(cells[a]), len(cells[b])])
        overlap = len(np.intersect1d(cells[a], cells[b], assume_unique=True)) / smaller
        wanted = dice.chance(np.interp(overlap, [0.35, 0.75], [1, 0.2]))
        if wanted and overlap > _LEAST_OVERLAP and smaller > _LEAST_AREA_RATIO * larger:
            pairs.append(ScanPair(scans[a], scans[b], overlap))
    return pairs[:most]


def endless_pairs(
    rng: np.random.Generator, odds: Mapping[str, float], per_scene: int = 8
) -> Iterator[ScanPair]:
    """Pairs from ever new scenes, whose kinds are drawn by `odds`. In some, one scan is very sparse."""
    dice = Dice(rng)
    while True:
        for pair in scene_pairs(rng, dice.pick(list(odds), list(odds.values())), per_scene):
            if pair.overlap > 0.25 and dice.chance(_SPARSE_SHARE):
                scans, side = [pair.source, pair.target], dice.pick([0, 1])
                scans[side] = rng.choice(scans[side], int(dice.scale(600, 2500)))
                yield ScanPair(scans[0], scans[1], pair.overlap)
            else:
                yield pair
