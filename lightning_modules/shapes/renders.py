"""Pairs of depth renders of an animation, with where each source point has gone."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numba
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.pairs import ScanPair, scene_pairs
from o3d_lepard.lightning_modules.scenes.wear import Waves
from o3d_lepard.lightning_modules.shapes.animations import SHAPES, Animation
from o3d_lepard.poses import random_rotation

SEEN_WITHIN = 0.022  # of the shape's length: 4DMatch's 4 cm on a person
_LEAST_OVERLAP = 0.15
_FEWEST_POINTS = 800
_TRIES = 7  # for pairs, on one animation
_RIGID_SHARE = 0.04
_WIDEST_SWING = 135  # degrees between the cameras
_FUSED_SHARE = 0.06


class _Scan(NamedTuple):
    points: np.ndarray
    moved: np.ndarray  # where those spots are in the other frame
    vertices: np.ndarray  # the index of one that is next to each


def endless_moved_pairs(rng: np.random.Generator, odds: Mapping[str, float]) -> Iterator[ScanPair]:
    """From ever new shapes, whose kinds are drawn by `odds`. Those may include rigid scenes."""
    dice = Dice(rng)
    while True:
        kind = dice.pick(list(odds), list(odds.values()))
        if kind in SHAPES:
            yield from rendered_pairs(dice, SHAPES[kind](dice), _FUSED_SHARE)
        else:
            yield from scene_pairs(rng, kind)


def rendered_pairs(dice: Dice, animation: Animation, fused_share: float = 0.0) -> Iterator[ScanPair]:
    """`fused_share` of the scans join several views."""
    frames, triangles, regions = animation

    def scan(vertices: np.ndarray, moved: np.ndarray, camera: np.ndarray, length: float) -> _Scan:
        others = [random_rotation(dice.rng) for _ in dice.times(1, 5)] if dice.chance(fused_share) else []
        views = [_render(dice, vertices, moved, triangles, own, length) for own in (camera, *others)]
        return _Scan(*map(np.concatenate, zip(*views, strict=True)))

    for _ in range(_TRIES):
        first, second = dice.rng.choice(len(frames), 2, replace=len(frames) < 2)
        before, after = frames[first], frames[first if dice.chance(_RIGID_SHARE) else second]
        length, camera = np.ptp(before, axis=0).max(), random_rotation(dice.rng)
        swing = Rotation.from_euler("x", _WIDEST_SWING * dice.between(0, 1) ** 0.7, degrees=True).as_matrix()
        source, target = scan(before, after, camera, length), scan(after, after, swing @ camera, length)
        if min(len(source.points), len(target.points)) >= _FEWEST_POINTS:
            tree, reach = KDTree(target.points, balanced_tree=False), SEEN_WITHIN * length
            overlap = float(np.isfinite(tree.query(source.moved[::16], distance_upper_bound=reach)[0]).mean())
            if overlap >= _LEAST_OVERLAP:
                known = None if regions is None else (regions[source.vertices], regions[target.vertices])
                yield ScanPair(source.points, target.points, overlap, source.moved, known)


def _render(
    dice: Dice,
    vertices: np.ndarray,
    moved: np.ndarray,
    triangles: np.ndarray,
    camera: np.ndarray,
    length: float,
) -> _Scan:
    """What a depth camera measures of the mesh."""
    distance, pixel = length * dice.between(1.2, 3), length / dice.between(130, 230)
    local = (vertices - (vertices.min(0) + vertices.max(0)) / 2) @ camera.T + (0, 0, distance)
    screen = local[:, :2] / local[:, 2:] * (distance / pixel)
    hits, shares = _rasterise(np.c_[screen - screen.min(0) + dice.rng.random(2), 1 / local[:, 2]], triangles)
    corners = triangles[hits]
    points, destinations = (np.einsum("nk,nkc->nc", shares, own[corners]) for own in (vertices, moved))
    kept = np.ones(len(points), bool)
    if dice.chance(0.25):
        kept &= Waves(dice, length * dice.scale(0.15, 0.8), 1, 4)(points)[:, 0] < dice.between(0.5, 1.4)
    if dice.chance(0.15) and len(points):
        heights = points @ random_rotation(dice.rng)[0]
        kept &= heights <= np.quantile(heights, dice.between(0.6, 0.95))
    if dice.chance(0.06):
        kept &= dice.rng.random(len(points)) < dice.between(0.15, 0.5)
    noise = length * dice.scale(0.0003, 0.004) * dice.chance(0.55)
    measured = points[kept] + dice.rng.normal(0, noise, (kept.sum(), 1)) * camera[2]
    return _Scan(measured, destinations[kept], corners[kept, 0])


@numba.njit(cache=True)
def _rasterise(screen: np.ndarray, triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each covered pixel, the nearest triangle and its corners' shares. Rows are x, y and 1 / depth."""
    height = int(screen[:, 1].max()) + 1
    pixels = (int(screen[:, 0].max()) + 1) * height
    nearness, hits, shares = np.zeros(pixels), np.full(pixels, -1), np.empty((pixels, 3))
    for index in range(len(triangles)):
        ax, ay, az = screen[triangles[index, 0]]
        bx, by, bz = screen[triangles[index, 1]]
        cx, cy, cz = screen[triangles[index, 2]]
        area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        if area == 0:
            continue
        for x in range(int(np.ceil(min(ax, bx, cx))), int(max(ax, bx, cx)) + 1):
            for y in range(int(np.ceil(min(ay, by, cy))), int(max(ay, by, cy)) + 1):
                a = ((bx - x) * (cy - y) - (cx - x) * (by - y)) / area
                b = ((cx - x) * (ay - y) - (ax - x) * (cy - y)) / area
                c, at = 1 - a - b, x * height + y
                near = a * az + b * bz + c * cz
                if min(a, b, c) >= 0 and near > nearness[at]:
                    nearness[at], hits[at] = near, index
                    shares[at] = a * az / near, b * bz / near, c * cz / near
    return hits[hits >= 0], shares[hits >= 0]
