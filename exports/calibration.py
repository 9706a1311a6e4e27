"""Fits the verdict's weights to a model, on generated pairs that it has not been trained on.

A Lepard's verdict is for its own matches. PointDSC's is for any other matcher's, and is fitted on FPFH's.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import track
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.special import logsumexp, softmax

from o3d_lepard.cloud import prepare
from o3d_lepard.evidence import evidence
from o3d_lepard.guess import Guess
from o3d_lepard.lightning_modules.scenes.pairs import PairSource
from o3d_lepard.lightning_modules.scenes.trials import endless_trials
from o3d_lepard.matchers import load_matcher
from o3d_lepard.model_file import LepardArchitecture, ModelFile
from o3d_lepard.pipeline import load_estimators
from o3d_lepard.poses import centred, move, rms_gap
from o3d_lepard.search import ROUNDS, PoseSearch, Round
from o3d_lepard.voxels import thin

_STREAM = 3  # apart from those of training and validation
_SHRINKAGE, _PULL = 0.2, 4.0  # towards zero, or towards earlier weights
_ONE_POSE_THEN_RIVALS = Round((0.8,), 1), Round((), 9)  # as from RANSAC, then as from PointDSC
# Other matchers' confidences have no common scale.
_ONLY_LEPARDS = {"support", "proposal_support", "matched", "sure_stretch"}


class Contest(NamedTuple):
    """One round's distinct candidates."""

    evidence: list[dict[str, float]]
    right: list[bool]


def calibrate(path: Path, pairs: int, own: PairSource | None = None) -> None:
    """Rewrites the model with new weights for its verdict. The old ones decide how far each search goes.

    With the user's `own` pairs, which are fewer, the new weights also keep near the old ones.
    """
    model = ModelFile.read(path)
    by_pair = track(islice(generated_contests(path, own=own), pairs), "Calibrating", pairs)
    verdict = fit_verdict(
        [contest for found in by_pair for contest in found], model.card.verdict if own else {}
    )
    replace(model, card=replace(model.card, verdict=verdict)).write(path)


def generated_contests(
    path: Path, threads: int | None = None, seed: int = 0, own: PairSource | None = None
) -> Iterator[list[Contest]]:
    """Pair by pair, without end."""
    card, rng = ModelFile.read(path).card, np.random.default_rng([_STREAM, seed])
    is_lepard = isinstance(card.architecture, LepardArchitecture)
    matcher = load_matcher(path if is_lepard else "fpfh", "auto", threads)
    estimators = load_estimators("auto" if is_lepard else path, matcher, "auto", threads)
    schedule, left_out = (ROUNDS["auto"], set()) if is_lepard else (_ONE_POSE_THEN_RIVALS, _ONLY_LEPARDS)
    for trial in endless_trials(rng, own):
        source, target = prepare(trial.source), prepare(trial.target)
        here, there = source.surface.centre, target.surface.centre
        truth, related = centred(trial.truth, here, there), trial.related
        guess = Guess(np.eye(4), trial.init).centred(here, there, here)
        search = PoseSearch(matcher, estimators, source, target, threads, guess)
        test = is_right(source.surface.points, target.surface.points, truth, search.candidates.coarse_voxel)
        yield [
            Contest(
                [{k: v for k, v in evidence(c).items() if k not in left_out} for c in ranked],
                [related and test(c.pose) for c in ranked],
            )
            for ranked, _ in search.rounds(schedule, to_the_end=not is_lepard)
        ]


def fit_verdict(contests: list[Contest], prior: Mapping[str, float] | None = None) -> dict[str, float]:
    """Maximum likelihood for the softmax over a round's candidates and "none of them"."""
    names, width = list(contests[0].evidence[0]), 1 + max(len(contest.right) for contest in contests)
    table = np.zeros((len(contests), width, len(names)))
    present, correct = np.zeros((2, len(contests), width), bool)
    for row, (seen, right) in enumerate(contests):
        table[row, 1 : len(seen) + 1] = [list(values.values()) for values in seen]
        present[row, : len(seen) + 1] = True
        correct[row, : len(seen) + 1] = [not any(right), *right]
    start = np.array([(prior or {}).get(name, 0) for name in names], float)
    shrinkage = np.array(
        [0 if name in ("constant", "point_constant") else _PULL if prior else _SHRINKAGE for name in names]
    )

    def loss_and_slope(weights: np.ndarray) -> tuple[float, np.ndarray]:
        everything, wanted = (np.where(mask, table @ weights, -np.inf) for mask in (present, correct))
        loss = (logsumexp(everything, 1) - logsumexp(wanted, 1)).sum() + shrinkage @ (weights - start) ** 2
        slope = np.tensordot(softmax(everything, 1) - softmax(wanted, 1), table, 2)
        return loss, slope + 2 * shrinkage * (weights - start)

    return dict(zip(names, minimize(loss_and_slope, start, jac=True).x.round(4).tolist(), strict=True))


def is_right(
    source: np.ndarray, target: np.ndarray, truth: np.ndarray, voxel: float
) -> Callable[[np.ndarray], bool]:
    """The test of a pose: whether it puts the overlap within a coarse voxel (RMS) of where it belongs."""
    points = thin(source, voxel / 4)
    gaps = KDTree(target, balanced_tree=False).query(move(points, truth))[0]
    overlap = points[gaps <= max(voxel / 4, gaps.min())]
    return lambda pose: bool(rms_gap(overlap, pose, truth) < voxel)
