"""Runs several methods on the same pairs, in turn, and scores their poses."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import open3d as o3d

from o3d_lepard.cloud import prepare_as
from o3d_lepard.evaluation.known_pairs import KnownPair, load_pair
from o3d_lepard.evaluation.measures import BENCHMARK_RMSE, benchmark_rmse
from o3d_lepard.evaluation.peers import open3d_ransac
from o3d_lepard.matches import BUDGETS
from o3d_lepard.open3d_results import RegistrationResult
from o3d_lepard.pipeline import register
from o3d_lepard.points import finite_rows
from o3d_lepard.poses import make_pose, move, random_rotation, rotation_error, shift_error
from o3d_lepard.surface import shared_voxels

_BENCHMARK_VOXEL = 0.05
_PEER_POINTS = 5000  # about what the benchmark's voxel leaves of a fragment

# From a source, a target and a voxel size, which only the peers need.
type Method = Callable[[np.ndarray, np.ndarray, float], np.ndarray | RegistrationResult]


@dataclass(frozen=True)
class Protocol:
    """The limits are for pairs without an information matrix. What is None is derived from each pair."""

    max_degrees: float = 5.0
    max_shift: float | None = None
    peer_voxel: float | None = None


class Outcome(NamedTuple):
    right: bool
    degrees: float
    shift: float  # at the source's centroid
    seconds: float
    trusted: bool | None


@dataclass(frozen=True)
class Summary:
    """Errors are medians over the right poses. The last two are None for a method with no verdict."""

    pairs: int
    recall: float
    median_degrees: float | None
    median_shift: float | None
    median_seconds: float
    mean_seconds: float
    trusted_right: int | None
    trusted_wrong: int | None


def standard_methods(peer: bool = True, **options: Any) -> dict[str, Method]:
    """`options` are `register`'s."""

    def ours(source: np.ndarray, target: np.ndarray, voxel: float) -> RegistrationResult:
        return register(source, target, **options)

    return {"o3d-lepard": ours, "Open3D RANSAC": open3d_ransac} if peer else {"o3d-lepard": ours}


def sample_pairs(pairs: list[KnownPair], most: int | None) -> list[KnownPair]:
    """Always the same ones."""
    return [pairs[index] for index in sorted(np.random.default_rng(0).permutation(len(pairs))[:most])]


def run_methods(
    pairs: Iterable[KnownPair], methods: Mapping[str, Method], protocol: Protocol
) -> dict[str, list[Outcome]]:
    """Gives every source a random pose first. Times run from arrays in memory to the refined pose."""
    rng = np.random.default_rng(0)
    outcomes: dict[str, list[Outcome]] = {name: [] for name in methods}
    for pair in pairs:
        loaded = load_pair(pair)
        clouds = prepare_as(str(pair.source), loaded.source), prepare_as(str(pair.target), loaded.target)
        source, target = (cloud.points[finite_rows(cloud.points)] for cloud in clouds)
        surfaces = [cloud.surface for cloud in clouds]
        usual_voxel, coarse_voxel = shared_voxels(surfaces, (_PEER_POINTS, BUDGETS[-1]), 1.0)
        voxel = protocol.peer_voxel or (usual_voxel if pair.information is None else _BENCHMARK_VOXEL)
        centre, turn = source.mean(0), random_rotation(rng)
        scramble = make_pose(turn, centre - turn @ centre + rng.normal(0, surfaces[0].radius, 3))
        scrambled = move(source, scramble)
        for name, method in methods.items():
            with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):
                if not outcomes[name]:
                    method(scrambled, target, voxel)  # loading is not timed
                start = time.perf_counter()
                found = method(scrambled, target, voxel)
                seconds = time.perf_counter() - start
            pose = getattr(found, "transformation", found) @ scramble
            degrees, shift = rotation_error(pose, loaded.truth), shift_error(pose, loaded.truth, centre)
            limits = protocol.max_degrees, protocol.max_shift or coarse_voxel
            right = is_right_pose(pose, loaded.truth, pair.information, *limits, centre)
            outcomes[name].append(Outcome(right, degrees, shift, seconds, getattr(found, "trusted", None)))
    return outcomes


def is_right_pose(
    pose: np.ndarray,
    truth: np.ndarray,
    information: np.ndarray | None,
    degrees: float,
    shift: float,
    centre: np.ndarray,
) -> bool:
    """By the 3DMatch benchmark's test where there is an `information` matrix, and else by the two limits."""
    if information is not None:
        return benchmark_rmse(pose, truth, information) <= BENCHMARK_RMSE
    return rotation_error(pose, truth) < degrees and shift_error(pose, truth, centre) < shift


def summarise(outcomes: list[Outcome]) -> Summary:
    right = [outcome for outcome in outcomes if outcome.right]
    seconds = [outcome.seconds for outcome in outcomes]
    trusted = [outcome.right for outcome in outcomes if outcome.trusted]
    has_verdict = outcomes[0].trusted is not None
    return Summary(
        pairs=len(outcomes),
        recall=len(right) / len(outcomes),
        median_degrees=float(np.median([outcome.degrees for outcome in right])) if right else None,
        median_shift=float(np.median([outcome.shift for outcome in right])) if right else None,
        median_seconds=float(np.median(seconds)),
        mean_seconds=float(np.mean(seconds)),
        trusted_right=trusted.count(True) if has_verdict else None,
        trusted_wrong=trusted.count(False) if has_verdict else None,
    )
