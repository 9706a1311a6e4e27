"""Pairs made from one scan or mesh: two parts of it, as two other scans might have seen them."""

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.pairs import ScanPair
from o3d_lepard.lightning_modules.scenes.wear import worn
from o3d_lepard.poses import random_rotation
from o3d_lepard.voxels import cell_labels

_PIXELS = 50  # across the scan's width
_FEWEST_POINTS = 200


def pair_of_views(dice: Dice, points: np.ndarray, radius: float, is_mesh: bool) -> ScanPair | None:
    """From centred points. The two share no point, so that the network cannot match the sampling."""
    heights = points @ random_rotation(dice.rng)[0]
    shared, middle = dice.between(0.12, 0.6), dice.between(0.4, 0.6)
    low, high = np.quantile(heights, [middle - shared / 2, middle + shared / 2])
    is_first, towards, views = dice.rng.random(len(points)) < 0.5, dice.rng.normal(size=3), []
    for kept in is_first & (heights < high), ~is_first & (heights > low):
        if dice.chance(0.9 if is_mesh else 0.3):
            kept &= _is_visible(points, dice.rng.normal(towards / np.linalg.norm(towards), 0.4), radius)
        noise = radius * dice.scale(0.0003, 0.005)
        views.append(worn(dice, dice.rng.normal(points[kept], noise), radius / 2))
    return (
        ScanPair(views[0], views[1], 2 * shared / (1 + shared))
        if min(map(len, views)) >= _FEWEST_POINTS
        else None
    )


def _is_visible(points: np.ndarray, direction: np.ndarray, radius: float) -> np.ndarray:
    """From far off in that direction."""
    pixel, direction = 4 * radius / _PIXELS, direction / np.linalg.norm(direction)
    turned = points @ np.linalg.qr(np.c_[direction, np.eye(3)])[0]
    nearness, labels = points @ direction, cell_labels(turned * (0, 1, 1), pixel)
    nearest = np.full(labels.max() + 1, -np.inf)
    np.maximum.at(nearest, labels, nearness)
    return nearness > nearest[labels] - 2 * pixel
