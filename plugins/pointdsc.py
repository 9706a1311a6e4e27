"""PointDSC in place of Open3D's RANSAC, with its arguments and its result."""

import os
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import open3d as o3d
from numpy.typing import ArrayLike
from open3d.pipelines import registration

from o3d_lepard.cloud import CloudLike, coordinates
from o3d_lepard.errors import InputError, check_distance
from o3d_lepard.estimators import EstimatorLike, PointDSC, load_estimator
from o3d_lepard.evidence import inlier_probabilities
from o3d_lepard.files.clouds import read_cloud
from o3d_lepard.matches import PointMatches, checked_pairs
from o3d_lepard.open3d_results import MatchResult
from o3d_lepard.plugins.descriptors import match_descriptors
from o3d_lepard.points import finite_rows
from o3d_lepard.result import ScoredPose
from o3d_lepard.runtime import Device
from o3d_lepard.selection import likely_poses

MOST_MATCHES = 10_000_000
_CHECKED_SAMPLES = 500


def registration_pointdsc_based_on_correspondence(
    source: CloudLike,
    target: CloudLike,
    corres: ArrayLike,
    max_correspondence_distance: float,
    estimation_method: registration.TransformationEstimation | None = None,
    ransac_n: int = 3,
    checkers: Sequence[registration.CorrespondenceChecker] = (),
    criteria: registration.RANSACConvergenceCriteria | None = None,
    *,
    estimator: EstimatorLike = "pointdsc",
    device: Device = "auto",
    threads: int | None = None,
) -> MatchResult:
    """As `registration_ransac_based_on_correspondence`, and with each match's inlier probability.

    Args:
        corres: K x 2 rows of the source and the target.
        max_correspondence_distance: The distance within which a match is right, and the scores' reach.
        estimation_method: Only point-to-point without scaling; any other is refused.
        ransac_n, checkers: A pose needs `ransac_n` inliers that pass every checker together. If none has
            them, the result is the identity with a fitness of 0, as in Open3D.
        criteria: `max_iteration` is the most poses to consider. A `confidence` of 1 turns off the early
            stop; below 1, the search stops as soon as it is sure.
        estimator: "pointdsc", or the path of a PointDSC model.
    """
    distance = check_distance(max_correspondence_distance)
    _check_options(estimation_method, ransac_n, checkers, criteria)
    pointdsc = load_estimator(estimator, device, threads)
    if not isinstance(pointdsc, PointDSC):
        raise InputError(f"estimator must be a PointDSC model here, and {estimator} is not one")
    clouds = coordinates("the source", source), coordinates("the target", target)
    corres = corres.cpu().numpy() if isinstance(corres, o3d.core.Tensor) else corres
    pairs = checked_pairs(corres, len(clouds[0]), len(clouds[1]))
    if len(pairs) > MOST_MATCHES:
        raise InputError(f"there are more than {MOST_MATCHES:,} matches; thin them first")
    matches = PointMatches(clouds[0][pairs[:, 0]], clouds[1][pairs[:, 1]], np.ones(len(pairs)))
    usable = finite_rows(np.c_[matches.source, matches.target])
    matches, pose, probabilities = matches.rows(usable), None, np.zeros(len(pairs))
    if len(usable) >= ransac_n:
        estimate = pointdsc.estimate(matches, distance)
        admits = _admission((source, target), clouds, pairs[usable], matches, distance, ransac_n, checkers)
        limits = criteria or registration.RANSACConvergenceCriteria()
        rounds = _rounds(pointdsc, estimate.poses, matches, distance, limits.max_iteration)
        likely = likely_poses(clouds, matches, rounds, distance, pointdsc.runtime, limits.confidence >= 1)
        pose = next(filter(admits, likely), None)
        if pose is not None:
            misses = np.sqrt(matches.squared_misses(pose)) / distance
            probabilities[usable] = inlier_probabilities(misses, estimate.probabilities)
    result = MatchResult.of(
        ScoredPose(pose, clouds, distance, pointdsc.runtime.device, pointdsc.runtime.threads)
    )
    result.matches, result.inlier_probabilities = pairs, probabilities
    return result


def registration_pointdsc_based_on_feature_matching(
    source: CloudLike,
    target: CloudLike,
    source_feature: registration.Feature | ArrayLike,
    target_feature: registration.Feature | ArrayLike,
    mutual_filter: bool,
    max_correspondence_distance: float,
    estimation_method: registration.TransformationEstimation | None = None,
    ransac_n: int = 3,
    checkers: Sequence[registration.CorrespondenceChecker] = (),
    criteria: registration.RANSACConvergenceCriteria | None = None,
    *,
    estimator: EstimatorLike = "pointdsc",
    device: Device = "auto",
    threads: int | None = None,
) -> MatchResult:
    """As `registration_ransac_based_on_feature_matching`, for any descriptor.

    A feature is Open3D's, or an array with one row for each point. Each source point is matched with the
    target point of the nearest feature; the rest is `registration_pointdsc_based_on_correspondence`.
    """
    check_distance(max_correspondence_distance)
    _check_options(estimation_method, ransac_n, checkers, criteria)
    sizes = len(coordinates("the source", source)), len(coordinates("the target", target))
    pairs = match_descriptors((source_feature, target_feature), sizes, mutual_filter)
    options = max_correspondence_distance, estimation_method, ransac_n, checkers, criteria
    return registration_pointdsc_based_on_correspondence(
        source, target, pairs, *options, estimator=estimator, device=device, threads=threads
    )


def _rounds(
    pointdsc: PointDSC, first: np.ndarray, matches: PointMatches, distance: float, most: int
) -> Iterator[np.ndarray]:
    yield first[:most]
    if most > len(first):
        yield pointdsc.poses_by_halves(matches, distance)[: most - len(first)]


def _check_options(method: Any, ransac_n: object, checkers: object, criteria: Any) -> None:
    if not isinstance(method, registration.TransformationEstimationPointToPoint | None):
        raise InputError(f"estimation_method must be point-to-point, not {type(method).__name__}")
    if method is not None and method.with_scaling:
        raise InputError("estimation_method has with_scaling=True, and PointDSC finds only rigid poses")
    if not (isinstance(ransac_n, Integral) and int(ransac_n) >= 3):
        raise InputError(f"ransac_n must be a whole number of at least 3, not {ransac_n!r}")
    kind = registration.CorrespondenceChecker
    if not (isinstance(checkers, Sequence) and all(isinstance(checker, kind) for checker in checkers)):
        raise InputError("checkers must be a list of Open3D's correspondence checkers")
    if not isinstance(criteria, registration.RANSACConvergenceCriteria | None):
        raise InputError(f"criteria must be RANSACConvergenceCriteria, not {type(criteria).__name__}")
    if criteria is not None and criteria.max_iteration < 1:
        raise InputError("criteria must have a max_iteration of at least 1")


def _admission(
    given: tuple[Any, Any],
    clouds: tuple[np.ndarray, np.ndarray],
    pairs: np.ndarray,
    matches: PointMatches,
    distance: float,
    ransac_n: int,
    checkers: Sequence[registration.CorrespondenceChecker],
) -> Callable[[np.ndarray], bool]:
    """RANSAC's own condition on a pose: that some sample of its matches passes all the checkers."""
    legacy = [_legacy(*both) for both in zip(given, clouds, strict=True)] if checkers else []
    on_normals = any(isinstance(c, registration.CorrespondenceCheckerBasedOnNormal) for c in checkers)
    if on_normals and not all(cloud.has_normals() for cloud in legacy):
        raise InputError("checkers has CorrespondenceCheckerBasedOnNormal, and a cloud has no normals")

    def admits(pose: np.ndarray) -> bool:
        misses, rng = matches.squared_misses(pose), np.random.default_rng(0)
        (inliers,) = np.nonzero(misses < distance**2)
        if len(inliers) < ransac_n:
            return False
        inliers = inliers[np.argsort(misses[inliers], kind="stable")]
        # The closest matches come first, so that a strict checker finds its sample too.
        for reach in np.geomspace(ransac_n, len(inliers), _CHECKED_SAMPLES).round().astype(int):
            sample = o3d.utility.Vector2iVector(pairs[rng.choice(inliers[:reach], ransac_n, replace=False)])
            if all(checker.Check(*legacy, sample, pose) for checker in checkers):
                return True
        return False

    return admits


def _legacy(given: Any, points: np.ndarray) -> o3d.geometry.PointCloud:
    """With its normals, if it has any."""
    if isinstance(given, str | os.PathLike):
        return read_cloud(given)
    if isinstance(given, o3d.t.geometry.PointCloud | o3d.t.geometry.TriangleMesh):
        given = given.to_legacy()
    if isinstance(given, o3d.geometry.PointCloud):
        return given
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))
    if isinstance(given, o3d.geometry.TriangleMesh):
        cloud.normals = given.vertex_normals
    return cloud
