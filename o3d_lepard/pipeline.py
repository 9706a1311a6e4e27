"""From two clouds to a pose, or to matches."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from o3d_lepard.cloud import CloudLike, PreparedCloud, prepare_pair
from o3d_lepard.errors import InputError, check_distance
from o3d_lepard.estimators import Estimator, EstimatorLike, PointDSC, Spectral, load_estimator
from o3d_lepard.guess import Guess
from o3d_lepard.lepard import LepardMatcher
from o3d_lepard.matched_rows import matched_rows
from o3d_lepard.matchers import Matcher, MatcherLike, load_matcher
from o3d_lepard.matches import Matches, PointMatches
from o3d_lepard.parallel import usable_cores
from o3d_lepard.poses import uncentred
from o3d_lepard.published_lepard import PublishedLepardMatcher
from o3d_lepard.refinement import default_distance, refine_pose
from o3d_lepard.result import Registration
from o3d_lepard.runtime import Device, check_hardware
from o3d_lepard.search import ROUNDS, Effort, PoseSearch
from o3d_lepard.units import unit_trouble
from o3d_lepard.verdict import Verdict, explain_doubt

if TYPE_CHECKING:
    from o3d_lepard.open3d_results import RegistrationResult

_LEAST_MATCH_CONFIDENCE = 0.05
_ON_A_DEVICE = LepardMatcher, PublishedLepardMatcher, PointDSC, Spectral


def register(
    source: CloudLike,
    target: CloudLike,
    *,
    init: ArrayLike | None = None,
    within: tuple[float, float] | None = None,
    max_correspondence_distance: float | None = None,
    refine: bool = True,
    effort: Effort = "auto",
    matcher: MatcherLike = "lepard",
    estimator: EstimatorLike = "auto",
    device: Device = "auto",
    threads: int | None = None,
) -> RegistrationResult:
    """Finds the rigid pose that moves `source` onto `target`, from any start and in any common unit.

    Args:
        source, target: Open3D clouds or meshes, N x 3 arrays, paths, or the results of `prepare`.
        init: A guess at the pose, which competes with those that the matches give.
        within: The most that the answer may differ from `init`, or else from the pose that the clouds are in:
            in degrees, and in distance at the source's centroid.
        max_correspondence_distance: For the final ICP and the scores; by default derived from the clouds.
        refine: Whether to end with an ICP at a finer resolution than the search's.
        effort: "auto" tries harder until it trusts a pose, "fast" tries once, and "thorough" tries all.
        matcher: "lepard", "fpfh" or another registered name; a model's path; or a function.
        estimator: "pointdsc", "spectral", "ransac", "fgr" or another registered name; a model's path; or a
            function. "auto" suits the matcher.
        device: "auto" takes CUDA where that works, and else the CPU.
        threads: The most CPU threads to use; by default all cores.

    Raises:
        InputError: A cloud, an argument or the model cannot be used. A pair that merely does not fit
            comes back with `trusted=False`.
    """
    from o3d_lepard.open3d_results import RegistrationResult

    settings = max_correspondence_distance, refine, effort, matcher, estimator, device, threads
    return RegistrationResult.of(find_pose(source, target, init, within, *settings))


def find_pose(
    source: CloudLike,
    target: CloudLike,
    init: ArrayLike | None = None,
    within: tuple[float, float] | None = None,
    distance: float | None = None,
    refine: bool = True,
    effort: Effort = "auto",
    matcher: MatcherLike = "lepard",
    estimator: EstimatorLike = "auto",
    device: Device = "auto",
    threads: int | None = None,
) -> Registration:
    """`register`, without Open3D's result type."""
    distance = None if distance is None else check_distance(distance)
    if effort not in tuple(ROUNDS):
        raise InputError(f"effort must be one of {', '.join(ROUNDS)}, not {effort!r}")
    guess = Guess.checked(init, within)
    check_hardware(device, threads)
    chosen = load_matcher(matcher, device, threads)
    estimators = load_estimators(estimator, chosen, device, threads)
    threads = threads or usable_cores()
    source, target = prepare_pair(source, target, threads)
    here, there = source.surface.centre, target.surface.centre
    centred = guess.centred(here, there, source.samples.mean(0) if guess.within else here)
    search = PoseSearch(chosen, estimators, source, target, threads, centred)
    found, candidates = _conclude(search, effort), search.candidates

    def fits(own: np.ndarray, other: np.ndarray) -> bool:
        clouds = prepare_pair(own, other, threads)
        rescaled = _conclude(PoseSearch(chosen, estimators, *clouds, threads), "fast")
        return bool(rescaled and rescaled.trusted)

    verdict = found if found and found.trusted else explain_doubt(found, candidates)
    if not verdict.trusted and (trouble := unit_trouble(source, target, fits)):
        verdict = verdict._replace(confidence=0.0, reason=trouble, rivals=())
    distance = distance or default_distance(candidates.fine_voxel)
    poses = [own.pose for own in (verdict.candidate, *verdict.rivals) if own]
    if verdict.candidate and refine:
        refined = refine_pose(candidates.source, candidates.target, poses[0], candidates.fine_voxel, distance)
        # The verdict is about the candidate, so an ICP that has slid away from it is dropped.
        if candidates.agree(verdict.candidate, refined) and candidates.allows(refined):
            poses[0] = refined
    pose, *rivals = [uncentred(own, here, there) for own in poses] or [guess.pose]
    graphs = [part for part in (chosen, *estimators) if isinstance(part, _ON_A_DEVICE)]
    return Registration(
        pose,
        verdict,
        rivals,
        (source, target),
        max_correspondence_distance=distance,
        voxel_size=candidates.coarse_voxel,
        device=graphs[0].runtime.device if graphs else "cpu",
        threads=threads,
    )


def match(
    source: CloudLike,
    target: CloudLike,
    deformable: bool = False,
    *,
    matcher: MatcherLike = "lepard",
    device: Device = "auto",
    threads: int | None = None,
) -> Matches:
    """A matcher's point matches. Lepard's are found with the source repositioned by the most likely pose.

    So they lean towards that pose, right or wrong: ask `register` whether it can be trusted. With
    `deformable` they are those of `register_deformable`: each warped point with the target's nearest.
    """
    if deformable:
        from o3d_lepard.deformable.pipeline import register_deformable

        return register_deformable(source, target, matcher=matcher, device=device, threads=threads).matches  # type: ignore[arg-type]
    check_hardware(device, threads)
    chosen, threads = load_matcher(matcher, device, threads), threads or usable_cores()
    source, target = prepare_pair(source, target, threads)
    if isinstance(chosen, LepardMatcher):
        found = _repositioned_matches(chosen, source, target, device)
    else:
        look = chosen.look(source, target, 1.0, 0)
        found = look.matches.best(None) if look else None
    return matched_rows(source, target, found, threads)


def load_estimators(
    estimator: EstimatorLike, matcher: Matcher, device: Device, threads: int | None
) -> list[Estimator]:
    if estimator != "auto":
        return [load_estimator(estimator, device, threads)]
    pointdsc = load_estimator("pointdsc", device, threads)
    # Spectral matching is quicker on Lepard's few, good matches, and enough for an easy pair.
    return [Spectral(matcher.runtime), pointdsc] if isinstance(matcher, LepardMatcher) else [pointdsc]


def _conclude(search: PoseSearch, effort: Effort) -> Verdict | None:
    verdicts = [verdict for _, verdict in search.rounds(ROUNDS[effort], effort == "thorough")]
    return verdicts[-1] if verdicts else None


def _repositioned_matches(
    lepard: LepardMatcher, source: PreparedCloud, target: PreparedCloud, device: Device
) -> PointMatches | None:
    search = PoseSearch(
        lepard, load_estimators("auto", lepard, device, lepard.runtime.threads), source, target
    )
    verdict = _conclude(search, "auto")
    if verdict is None or (candidate := verdict.candidate) is None:
        return None
    found = lepard.rematch(min(search.looks, key=lambda look: look.voxels), candidate.pose)
    return found.best(int(np.sum(found.confidence > _LEAST_MATCH_CONFIDENCE)))
