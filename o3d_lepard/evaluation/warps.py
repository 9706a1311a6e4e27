"""Scores the deformable registration on pairs with a true flow. As in 4DMatch, lengths are metres."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from o3d_lepard.deformable.pipeline import register_deformable
from o3d_lepard.evaluation import measures
from o3d_lepard.evaluation.known_pairs import KnownPair, LoadedPair, load_pair
from o3d_lepard.poses import best_pose, move, random_rotation

_NEAR = 0.04  # for overlap, for inliers and for NFMR
_HIGH_OVERLAP = 0.45


def warp_tables(pairs: Iterable[KnownPair], **options: Any) -> dict[str, dict[str, float]]:
    """Means, by overlap and then by measure. `options` are `register_deformable`'s."""
    rng = np.random.default_rng(0)
    rows: dict[str, list[dict[str, float]]] = defaultdict(list)
    for known in pairs:
        pair = load_pair(known)
        source, places = pair.source @ random_rotation(rng), pair.true_places()
        if not rows:
            register_deformable(source, pair.target, **options)  # loading is not timed
        start = time.perf_counter()
        result = register_deformable(source, pair.target, **options)
        seconds = time.perf_counter() - start
        seen = measures.seen_by(pair.target, places, _NEAR)
        own, other = result.matches.pairs.T
        scored = seen if pair.scored_rows is None else pair.scored_rows
        # Motions are blended in the file's own frames, as the benchmark does.
        nfmr = measures.flow_recall(
            (pair.source[own], pair.target[other]), pair.source[scored], places[scored]
        )
        is_right = measures.is_right_warp(result.points, places, pair.target, result.voxel_size)
        rows[overlap_class(seen)].append(
            {
                "NFMR %": 100 * nfmr,
                "Inlier ratio %": 100 * measures.inlier_ratio(places[own], pair.target[other], _NEAR),
                **point_scores(result.points, pair, seen),
                "Error of the best rigid motion, cm": best_rigid_error(pair, seen),
                "Right %": 100 * is_right,
                "Trusted and right %": 100 * (result.trusted and is_right),
                "Trusted and wrong %": 100 * (result.trusted and not is_right),
                "Seconds": seconds,
            }
        )
    return {name: means(own) for name, own in sorted(rows.items())}


def overlap_class(seen: np.ndarray) -> str:
    return f"Overlap {'over' if seen.mean() > _HIGH_OVERLAP else 'up to'} {_HIGH_OVERLAP:.0%}"


def point_scores(warped: np.ndarray, pair: LoadedPair, seen: np.ndarray) -> dict[str, float]:
    """Over the points that the target sees."""
    flow = pair.true_places() - move(pair.source, pair.truth)
    scores = measures.flow_scores(warped[seen], pair.true_places()[seen], flow[seen])
    names = "End-point error, cm", "Strict accuracy %", "Relaxed accuracy %"
    return {name: 100 * score for name, score in zip(names, scores, strict=True)}


def best_rigid_error(pair: LoadedPair, seen: np.ndarray) -> float:
    points, places = pair.source[seen], pair.true_places()[seen]
    return 100 * float(np.linalg.norm(move(points, best_pose(points, places)) - places, axis=1).mean())


def means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {"Pairs": len(rows)} | {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
