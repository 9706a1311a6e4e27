"""The papers' protocol: match, estimate a pose with no ICP, and score both the matches and the pose."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from o3d_lepard.candidates import votes
from o3d_lepard.errors import InputError
from o3d_lepard.estimators import load_estimator, propose
from o3d_lepard.evaluation import measures
from o3d_lepard.evaluation.known_pairs import KnownPair, LoadedPair, load_pair
from o3d_lepard.matchers import load_matcher
from o3d_lepard.matches import PointMatches
from o3d_lepard.nearest_descriptors import nearest_descriptors
from o3d_lepard.pipeline import match
from o3d_lepard.poses import move, rotation_error, shift_error
from o3d_lepard.published_lepard import PublishedLepardMatcher
from o3d_lepard.radius_pyramid import input_level
from o3d_lepard.runtime import Device

DESCRIPTORS = "fcgf", "fpfh"
_LEPARDS_RANSAC_DISTANCE = 0.05
_LEAST_INLIER_RATIO = 0.05


class Thresholds(NamedTuple):
    inlier: float
    degrees: float = 0.0
    shift: float = 0.0


_THRESHOLDS = {
    "3DMatch": Thresholds(0.1, 15, 0.3),
    "KITTI": Thresholds(0.6, 5, 0.6),
    "4DMatch": Thresholds(0.04),
}


def paper_table(pairs: Iterable[KnownPair], matcher: str, estimator: str, device: Device) -> dict[str, float]:
    """By the measure's name. Shares are in per cent, and errors are means over the right poses."""
    values: dict[str, list[float]] = defaultdict(list)
    by_scene: dict[Path, list[float]] = defaultdict(list)
    for pair in pairs:
        if pair.benchmark is None:
            raise InputError("--paper needs one of the papers' layouts, which set its thresholds")
        loaded, limits = load_pair(pair), _THRESHOLDS[pair.benchmark]
        matches, is_published = _match(loaded, matcher, device)
        places = move(matches.source, loaded.truth)
        if loaded.flow is not None and len(places):
            places = move(
                matches.source + measures.blended(loaded.flow, loaded.source, matches.source), loaded.truth
            )
        ratio = measures.inlier_ratio(places, matches.target, limits.inlier)
        values["IR (inlier ratio)"].append(100 * ratio)
        if loaded.flow is not None:
            if (rows := loaded.scored_rows) is not None:
                recall = measures.flow_recall(matches[:2], loaded.source[rows], loaded.true_places()[rows])
                values["NFMR"].append(100 * recall)
            continue
        values["FMR"].append(100 * (ratio > _LEAST_INLIER_RATIO))
        own = estimator if estimator != "auto" else "ransac" if is_published else "pointdsc"
        is_lepards = is_published and own == "ransac" and pair.benchmark == "3DMatch"
        pose = _estimate(matches, own, _LEPARDS_RANSAC_DISTANCE if is_lepards else limits.inlier, device)
        if pair.information is not None:
            is_right = (
                measures.benchmark_rmse(pose, loaded.truth, pair.information) <= measures.BENCHMARK_RMSE
            )
            values["RR, Lepard's protocol (RMSE, all pairs)"].append(100 * is_right)
            by_scene[pair.source.parent] += [] if pair.consecutive else [100 * is_right]
        for name, value in _pose_scores(matches, pose, loaded.truth, limits).items():
            values[name].append(value)
    values["RR, standard protocol (RMSE, mean of scenes)"] = [
        np.mean(own) for own in by_scene.values() if own
    ]
    return {"Pairs": len(values["IR (inlier ratio)"])} | {
        name: float(np.mean(own)) for name, own in values.items() if own
    }


def _match(pair: LoadedPair, matcher: str, device: Device) -> tuple[PointMatches, bool]:
    """And whether they are the published Lepard's."""
    if pair.features is not None:
        return PointMatches(
            pair.source, pair.target[nearest_descriptors(*pair.features)], np.ones(len(pair.source))
        ), False
    if isinstance(chosen := load_matcher(matcher, device, None), PublishedLepardMatcher):
        cell, rng = chosen.runtime.model.card.architecture.cell, np.random.default_rng(0)
        return chosen.match(*(points[input_level(points, cell, rng)] for points in pair[:2])), True
    rows, confidences = match(pair.source, pair.target, matcher=matcher, device=device)
    return PointMatches(pair.source[rows[:, 0]], pair.target[rows[:, 1]], confidences), False


def _estimate(matches: PointMatches, estimator: str, distance: float, device: Device) -> np.ndarray:
    if len(matches.source) < 3:
        return np.eye(4)
    poses = propose(load_estimator(estimator, device, None), matches, distance)
    return poses[votes(matches, poses, distance).sum(-1).argmax()] if len(poses) else np.eye(4)


def _pose_scores(
    matches: PointMatches, pose: np.ndarray, truth: np.ndarray, limits: Thresholds
) -> dict[str, float]:
    degrees, shift = rotation_error(pose, truth), shift_error(pose, truth, np.zeros(3))
    is_right = degrees < limits.degrees and shift < limits.shift
    kept, true = (matches.squared_misses(own) < limits.inlier**2 for own in (pose, truth))
    names = "Inlier precision", "Inlier recall", "Inlier F1"
    return {
        f"RR, PointDSC's protocol ({limits.degrees} degrees, {100 * limits.shift:.0f} cm)": 100 * is_right,
        **({"RRE, degrees": degrees, "RTE, cm": 100 * shift} if is_right else {}),
        **{name: 100 * score for name, score in zip(names, measures.inlier_scores(kept, true), strict=True)},
    }
