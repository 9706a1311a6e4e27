"""Fits the verdict's weights to a model, on generated pairs that it has not been trained on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import track
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.special import logsumexp

from o3d_lepard.cloud import prepare
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.pairs import endless_pairs
from o3d_lepard.matcher import LepardMatcher
from o3d_lepard.model_file import ModelFile
from o3d_lepard.poses import make_pose, move, random_rotation, rms_gap
from o3d_lepard.search import PoseSearch
from o3d_lepard.verdict import evidence, judged_rounds
from o3d_lepard.voxels import thin

_SCENES = {"room": 0.6, "street": 0.15, "object": 0.25}
_UNRELATED_SHARE = 0.15
_SEED = 3, 0  # apart from the streams of training and validation
_SHRINKAGE = 0.2


class Contest(NamedTuple):
    """One round's distinct candidates."""

    evidence: list[dict[str, float]]
    right: list[bool]


def calibrate(path: Path, pairs: int) -> None:
    """Rewrites the model with new weights for its verdict. The old ones decide how far each search goes."""
    matcher, rng = LepardMatcher(path), np.random.default_rng(_SEED)
    contests: list[Contest] = []
    for source, target, related in track(islice(_scans(rng), pairs), "Calibrating", pairs):
        contests += _contests(matcher, source, target, random_rotation(rng), related)
    model = ModelFile.read(path)
    replace(model, card=replace(model.card, verdict=fit_verdict(contests))).write(path)


def fit_verdict(contests: list[Contest]) -> dict[str, float]:
    """Maximum likelihood for the softmax over a round's candidates and "none of them"."""
    names, width = list(contests[0].evidence[0]), 1 + max(len(contest.right) for contest in contests)
    table = np.zeros((len(contests), width, len(names)))
    present, correct = np.zeros((2, len(contests), width), bool)
    for row, (seen, right) in enumerate(contests):
        table[row, 1 : len(seen) + 1] = [list(values.values()) for values in seen]
        present[row, : len(seen) + 1] = True
        correct[row, : len(seen) + 1] = [not any(right), *right]
    shrinkage = np.array([0 if name == "constant" else _SHRINKAGE for name in names])

    def loss(weights: np.ndarray) -> float:
        everything, wanted = (logsumexp(table @ weights, axis=1, b=mask) for mask in (present, correct))
        return (everything - wanted).sum() + shrinkage @ weights**2

    return dict(zip(names, minimize(loss, np.zeros(len(names))).x.round(4).tolist(), strict=True))


def _scans(rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """An unrelated pair is from two scenes of one kind, so that it looks alike."""
    streams = {scene: pairwise(endless_pairs(rng, {scene: 1}, per_scene=1)) for scene in _SCENES}
    while True:
        earlier, pair = next(streams[Dice(rng).pick(list(_SCENES), list(_SCENES.values()))])
        related = rng.random() > _UNRELATED_SHARE
        yield pair.source, (pair if related else earlier).target, related


def _contests(
    matcher: LepardMatcher,
    source_scan: np.ndarray,
    target_scan: np.ndarray,
    rotation: np.ndarray,
    related: bool,
) -> Iterator[Contest]:
    source, target = prepare(source_scan @ rotation), prepare(target_scan)
    truth = make_pose(rotation, rotation @ source.surface.centre - target.surface.centre)
    search = PoseSearch(matcher, source, target)
    points = thin(source.surface.points, search.fine_voxel)
    gaps = KDTree(target.surface.points).query(move(points, truth))[0]
    overlapping = points[gaps <= max(search.fine_voxel, gaps.min())]
    for ranked, _ in judged_rounds(search, "auto", matcher.card.verdict):
        right = [related and bool(rms_gap(overlapping, c.pose, truth) < search.coarse_voxel) for c in ranked]
        yield Contest([evidence(candidate) for candidate in ranked], right)
