"""Fits a deformable model's two confidences, on pairs that it has not been trained on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import track
from scipy.spatial import KDTree

from o3d_lepard.cloud import prepare
from o3d_lepard.deformable.confidence import evidence
from o3d_lepard.deformable.fitting import fit_warp
from o3d_lepard.deformable.pipeline import load_deformable
from o3d_lepard.evaluation.measures import is_right_warp
from o3d_lepard.exports.calibration import Contest, fit_verdict
from o3d_lepard.lightning_modules.data import generated_pairs
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.scenes.pairs import PairSource
from o3d_lepard.model_file import ModelFile
from o3d_lepard.poses import random_rotation

_STREAM = 4
_UNRELATED, _RESCALED = 0.1, 0.04  # shares of the pairs
_POINTS = 24  # of each pair


class Outcome(NamedTuple):
    whole: Contest
    points: list[Contest]


def calibrate_warps(path: Path, pairs: int, own: PairSource | None = None) -> None:
    """Rewrites the model. With the user's `own` pairs, the new weights keep near the old ones."""
    store_verdict(path, list(track(islice(outcomes(path, own=own), pairs), "Calibrating", pairs)), bool(own))


def store_verdict(path: Path, found: list[Outcome], near_old: bool = False) -> None:
    model = ModelFile.read(path)
    prior = model.card.verdict if near_old else {}
    verdict = fit_verdict([own.whole for own in found], prior)
    verdict |= fit_verdict([point for own in found for point in own.points], prior)
    replace(model, card=replace(model.card, verdict=verdict)).write(path)


def outcomes(
    path: Path, threads: int | None = None, seed: int = 0, own: PairSource | None = None
) -> Iterator[Outcome]:
    """Without end. Some pairs show two different shapes, or one in two sizes."""
    rng, lepard = np.random.default_rng([_STREAM, seed]), load_deformable(path, "auto", threads)
    others = generated_pairs(Recipe.load("deformable"), rng)
    for pair in own(rng) if own else generated_pairs(Recipe.load("deformable"), rng):
        seen, moved, luck = pair.target, pair.source if pair.moved is None else pair.moved, rng.random()
        if luck < _UNRELATED:
            seen = next(others).target
            seen = seen * pair.target.std(0).max() / seen.std(0).max()
        elif luck < _UNRELATED + _RESCALED:
            seen = seen * rng.choice([0.3, 0.4, 2.5, 3.3])
        turn = random_rotation(rng)
        source, target = prepare(pair.source @ turn), prepare(seen)
        if (fit := fit_warp(lepard, source, target)) is None:
            continue
        rows = KDTree(source.points).query(fit.source.points * fit.voxel + source.surface.centre)[1]
        places = (moved[rows] - target.surface.centre) / fit.voxel
        related = luck >= _UNRELATED + _RESCALED
        right = related & (np.linalg.norm(fit.warped - places, axis=1) < 1)
        whole, each = evidence(fit)
        yield Outcome(
            Contest([whole], [related and is_right_warp(fit.warped, places, fit.target.points, 1.0)]),
            [
                Contest([{name: each[name][k] for name in each}], [right[k]])
                for k in rng.choice(len(right), _POINTS)
            ],
        )
