"""Putative matches on generated scans, from FPFH, from Lepard and by chance, for PointDSC to learn from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from o3d_lepard.lightning_modules import fpfh
from o3d_lepard.lightning_modules.examples import collate, make_example
from o3d_lepard.lightning_modules.networks.lepard import Lepard
from o3d_lepard.lightning_modules.networks.matching import best_matches
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.pairs import ScanPair
from o3d_lepard.match_graph import FEWEST_ROWS, MatchGraph, build_match_graph
from o3d_lepard.matches import LEPARD_MATCHES, PointMatches
from o3d_lepard.nearest_descriptors import nearest_descriptors
from o3d_lepard.poses import make_pose, random_rotation
from o3d_lepard.surface import Surface, shared_voxels
from o3d_lepard.voxels import thin

LEAST_INLIER_SHARE = 0.01


class MatchSet(NamedTuple):
    """Both ends lie in the scene's frame, so the true pose is the identity."""

    matches: PointMatches
    distance: float  # the inlier distance that a user would pick

    def inliers(self) -> np.ndarray:
        return self.matches.squared_misses(np.eye(4)) < self.distance**2


class MatchBatch(NamedTuple):
    graph: MatchGraph[Tensor]
    labels: Tensor
    pose: Tensor


def fpfh_matches(dice: Dice, pair: ScanPair) -> MatchSet:
    (source, target), voxel = _thinned(dice, pair)
    # Open3D's normals take a side from the scan's own frame, so two scans agree on it only in part.
    side, disagreement = dice.rng.normal(size=3), dice.scale(0.1, 2)
    mine, theirs = (fpfh.describe(p, voxel, dice.rng.normal(side, disagreement)) for p in (source, target))
    nearest, rows = nearest_descriptors(mine, theirs), np.arange(len(source))
    if dice.chance(0.2):
        rows = rows[nearest_descriptors(theirs[nearest], mine) == rows]
    return MatchSet(PointMatches(source[rows], target[nearest[rows]], np.ones(len(rows))), 1.8 * voxel)


def scattered_matches(dice: Dice, pair: ScanPair) -> MatchSet:
    """As from a descriptor whose hits and misses are independent of their neighbours'."""
    (source, target), voxel = _thinned(dice, pair)
    distance = voxel * dice.scale(0.5, 3)
    ends = dice.rng.choice(target, len(source))
    (overlap,) = np.nonzero(KDTree(target).query(source)[0] < 2 * voxel)
    hits = dice.rng.permutation(overlap)[: int(len(source) * dice.scale(LEAST_INLIER_SHARE, 0.3))]
    ends[hits] = dice.rng.normal(source[hits], distance * dice.scale(0.03, 0.45))
    return MatchSet(PointMatches(source, ends, np.ones(len(source))), distance)


@torch.no_grad()
def lepard_matches(dice: Dice, pair: ScanPair, network: Lepard, budgets: Sequence[int]) -> MatchSet:
    """Pooled over a few looks, as in a search."""
    looks, voxels = [], []
    for _ in range(dice.pick([1, 2, 3, 4])):
        example = make_example(dice.rng, pair, budgets, dice.between(0.35, 0.8))
        batch = collate([example])
        clouds = [network.encoder(batch.source), network.encoder(batch.target)]
        surfels, features = [c.coarse_surfels for c in clouds], [c.coarse_features for c in clouds]
        found = best_matches(network.match(surfels, features, batch.coarse_valid)[0])
        rows, columns, confidence = (field[0, :LEPARD_MATCHES].numpy() for field in found)
        real = (rows < len(example.source.coarse)) & (columns < len(example.target.coarse))
        ends = example.source.coarse[rows[real]], example.target.coarse[columns[real]]
        looks.append((*example.in_scene(*ends), confidence[real]))
        voxels.append(example.voxel)
    return MatchSet(PointMatches(*map(np.concatenate, zip(*looks, strict=True))), float(np.mean(voxels)))


def _thinned(dice: Dice, pair: ScanPair) -> tuple[list[np.ndarray], float]:
    (voxel,) = shared_voxels([Surface(scan) for scan in pair[:2]], [int(dice.scale(2500, 8000))], 1.0)
    turns = random_rotation(dice.rng), random_rotation(dice.rng)
    return [thin(scan @ turn, voxel) @ turn.T for scan, turn in zip(pair[:2], turns, strict=True)], voxel


def varied(dice: Dice, given: MatchSet) -> MatchSet:
    """Another problem from the same matches: another distance, fewer inliers or fewer matches."""
    matches, distance = given.matches, given.distance * dice.scale(0.75, 1.33)
    inliers = MatchSet(matches, distance).inliers()
    kept = np.ones(len(inliers), bool)
    if dice.chance(0.4) and inliers.mean() > 3 * LEAST_INLIER_SHARE:
        # Whole regions go, near misses too, as when the scans overlap less.
        order = np.argsort(matches.source @ dice.rng.normal(size=3))
        wanted = len(inliers) * dice.scale(LEAST_INLIER_SHARE, inliers.mean())
        beyond = order[np.cumsum(inliers[order]) > wanted]
        kept[beyond] = matches.squared_misses(np.eye(4))[beyond] > (3 * distance) ** 2
    if dice.chance(0.15):
        kept &= dice.rng.random(len(kept)) < dice.scale(0.03, 1)
    if dice.chance(0.2):
        matches = matches._replace(confidence=np.ones(len(kept)))
    return MatchSet(matches.rows(kept) if kept.sum() >= 3 else matches, distance)


def collate_matches(rng: np.random.Generator, sets: Sequence[MatchSet]) -> MatchBatch:
    """Each set is cut to one size, with few binary digits so that torch's CPU kernels recur."""
    count = max(FEWEST_ROWS, min(len(own.matches.source) for own in sets))
    count -= count % (1 << (count.bit_length() - 3))
    graphs, labels, poses = [], [], []
    for own in sets:
        rows = np.resize(rng.permutation(len(own.matches.source)), count)
        source, target, confidence = own.matches.rows(rows)
        centres = source.mean(0), target.mean(0)
        centred = PointMatches(source - centres[0], target - centres[1], confidence)
        graphs.append(build_match_graph(centred, own.distance))
        labels.append(own.inliers()[rows])
        poses.append(make_pose(shift=(centres[0] - centres[1]) / own.distance))
    graph = MatchGraph(*(torch.from_numpy(np.stack(field)) for field in zip(*graphs, strict=True)))
    return MatchBatch(graph, *(torch.from_numpy(np.stack(field)).float() for field in (labels, poses)))
