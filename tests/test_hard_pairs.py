import numpy as np
import pytest
from helpers import gap

import o3d_lepard
from o3d_lepard.lightning_modules.scenes.pairs import endless_pairs
from o3d_lepard.tiles import tiles


def in_a_map(scan, rng):
    others = (pair.target for pair in endless_pairs(rng, {"room": 1}, per_scene=1) if len(pair.target) > 5000)
    places = [(7 * x, 7 * y, 0) for x in range(4) for y in range(3)][1:]
    return np.concatenate([scan, *(next(others) + scan.mean(0) + place for place in places)])


def sparse(scan, rng):
    return rng.choice(scan, 1000, replace=False)


def from_a_tripod(scan, rng):
    ranges = np.linalg.norm(scan - scan[0], axis=1).clip(min=0.3)
    return np.r_[scan, rng.normal(rng.choice(scan, 400_000, p=ranges**-4 / np.sum(ranges**-4)), 0.003)]


def among_strays(scan, rng):
    return np.r_[scan, rng.uniform(-8, 8, (len(scan) // 19, 3)) + scan.mean(0)]


@pytest.mark.parametrize("change", [in_a_map, sparse, from_a_tripod, among_strays])
def test_in_both_orders(room, rng, change):
    source, target, truth = room[0], change(room[1], rng), room[2]
    there, back = o3d_lepard.register(source, target), o3d_lepard.register(target, source)
    assert gap(source, there.transformation, truth) < 0.02
    assert gap(source, np.linalg.inv(back.transformation), truth) < 0.02


def test_matches_of_a_part_lie_where_it_belongs(room, rng):
    source, whole, truth = room[0], in_a_map(room[1], rng), room[2]
    pairs = o3d_lepard.match(source, whole).pairs
    misses = np.linalg.norm(source[pairs[:, 0]] @ truth[:3, :3].T + truth[:3, 3] - whole[pairs[:, 1]], axis=1)
    assert len(pairs) > 30
    assert np.mean(misses < 0.4) > 0.8


def test_tiles_hold_every_point_with_its_neighbours(rng):
    points = rng.uniform(0, 1, (3000, 3)) * (1, 1, 0)
    held = np.zeros(len(points), bool)
    neighbours = np.argsort(np.linalg.norm(points[:, None] - points, axis=2))[:, :20]
    for rows in (found := list(tiles(points, 300))):
        held |= np.isin(neighbours, rows).all(1)
    assert held.all()
    assert len(found) < 50
