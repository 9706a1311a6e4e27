"""From two clouds to a pose, or to matches."""

from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.cloud import CloudLike, PreparedCloud, prepare_pair
from o3d_lepard.errors import InputError
from o3d_lepard.icp import default_distance, refine_pose
from o3d_lepard.matcher import LepardMatcher, MatcherLike, load_matcher
from o3d_lepard.parallel import both
from o3d_lepard.poses import make_pose
from o3d_lepard.result import RegistrationResult, finite_rows
from o3d_lepard.runtime import Device
from o3d_lepard.search import ROUNDS, Effort, PoseSearch
from o3d_lepard.verdict import NO_POSE, Verdict, judged_rounds

_LEAST_MATCH_CONFIDENCE = 0.05


class Matches(NamedTuple):
    pairs: np.ndarray  # K x 2: rows of the given source and target, the most confident first
    confidences: np.ndarray


def register(
    source: CloudLike,
    target: CloudLike,
    *,
    max_correspondence_distance: float | None = None,
    refine: bool = True,
    effort: Effort = "auto",
    matcher: MatcherLike = "lepard",
    device: Device = "auto",
    threads: int | None = None,
) -> RegistrationResult:
    """Finds the rigid pose that moves `source` onto `target`, from any start and in any common unit.

    Args:
        source, target: Open3D clouds or meshes, N x 3 arrays, paths, or the results of `prepare`.
        max_correspondence_distance: For the final ICP and the scores; by default derived from the clouds.
        refine: Whether to end with an ICP at a finer resolution than the search's.
        effort: "auto" tries harder until it trusts a pose, "fast" tries once, and "thorough" tries all.
        matcher: "lepard", or the path of an exported model.
        device: "auto" takes CUDA where that works, and else the CPU.
        threads: The most CPU threads to use; by default all cores.

    Raises:
        InputError: A cloud, an argument or the model cannot be used. A pair that merely does not fit
            comes back with `trusted=False`.
    """
    distance = max_correspondence_distance
    if distance is not None and not (isinstance(distance, Real) and 0 < float(distance) < np.inf):
        raise InputError(f"max_correspondence_distance must be a positive number, not {distance!r}")
    if effort not in ROUNDS:
        raise InputError(f"effort must be one of {', '.join(ROUNDS)}, not {effort!r}")
    lepard = load_matcher(matcher, device, threads)
    source, target = prepare_pair(source, target, lepard.threads)
    search, verdict = _search(lepard, source, target, effort)
    distance = float(distance or default_distance(search.fine_voxel))
    pose = np.eye(4)
    if verdict.candidate:
        pose = verdict.candidate.pose
        if refine:
            refined = refine_pose(source.surface, target.surface, pose, search.fine_voxel, distance)
            # The verdict is about the candidate, so an ICP that has slid away from it is dropped.
            pose = refined if search.agree(verdict.candidate, refined) else pose
        pose = make_pose(shift=target.surface.centre) @ pose @ make_pose(shift=-source.surface.centre)
    return RegistrationResult(
        pose,
        verdict,
        (source.points, target.points),
        max_correspondence_distance=distance,
        voxel_size=search.coarse_voxel,
        device=lepard.device,
        threads=lepard.threads,
    )


def match(
    source: CloudLike,
    target: CloudLike,
    *,
    matcher: MatcherLike = "lepard",
    device: Device = "auto",
    threads: int | None = None,
) -> Matches:
    """Lepard's point matches, found with the source repositioned by the most likely pose.

    They lean towards that pose, right or wrong: ask `register` whether it can be trusted.
    """
    lepard = load_matcher(matcher, device, threads)
    source, target = prepare_pair(source, target, lepard.threads)
    search, verdict = _search(lepard, source, target, "auto")
    if verdict.candidate is None:
        return Matches(np.empty((0, 2), np.int32), np.empty(0))
    finest = min(search.looks, key=lambda look: look.voxels)
    found = lepard.rematch(finest, verdict.candidate.pose)
    found = found.best(int(np.sum(found.confidence > _LEAST_MATCH_CONFIDENCE)))
    rows = both(
        lambda: _nearest_rows(source, found.source),
        lambda: _nearest_rows(target, found.target),
        lepard.threads,
    )
    pairs = np.stack(rows, 1).astype(np.int32)
    first = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
    return Matches(pairs[first], found.confidence[first])


def _search(
    matcher: LepardMatcher, source: PreparedCloud, target: PreparedCloud, effort: Effort
) -> tuple[PoseSearch, Verdict]:
    search = PoseSearch(matcher, source, target)
    verdicts = [verdict for _, verdict in judged_rounds(search, effort, matcher.card.verdict)]
    return search, verdicts[-1] if verdicts else NO_POSE


def _nearest_rows(cloud: PreparedCloud, places: np.ndarray) -> np.ndarray:
    rows = finite_rows(cloud.points)
    tree = KDTree(cloud.points[rows], leafsize=64, balanced_tree=False, compact_nodes=False)
    return rows[tree.query(places + cloud.surface.centre)[1]]
