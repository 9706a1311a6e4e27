"""Chooses one pose for matches that the user brings, asking the clouds where the matches leave doubt."""

from collections.abc import Callable
from itertools import islice

import numpy as np
from scipy.special import expit

from o3d_lepard.candidates import Candidates, Proposal, distinct_proposals
from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.errors import CloudError
from o3d_lepard.matchers import BUDGETS
from o3d_lepard.matches import PointMatches
from o3d_lepard.parallel import both
from o3d_lepard.poses import exactly_rigid, make_pose
from o3d_lepard.runtime import Runtime
from o3d_lepard.surface import shared_voxels
from o3d_lepard.verdict import rank

_RIVAL_RATIO = 0.4  # a pose with this much of the best one's support is its rival
_MOST_RIVALS = 10
_APART = 2.0  # in inlier distances
_MOST_VOTERS = 20_000
_REFIT_REACHES = np.r_[
    np.full(12, 1.6), np.full(8, 1.2)
]  # in inlier distances; a wide kernel has one optimum
_BLUR = 0.08  # of a residual, in inlier distances, through the pose's own error
_WITNESSES = 5


def choose_pose(
    clouds: tuple[np.ndarray, np.ndarray],
    matches: PointMatches,
    poses: np.ndarray,
    distance: float,
    admits: Callable[[np.ndarray], bool],
    exhaustive: bool,
    runtime: Runtime,
) -> np.ndarray | None:
    """The likeliest pose that `admits` accepts, fitted to its inliers. The clouds only choose, by the
    verdict of `runtime`'s model.
    """
    voters = matches.best(_MOST_VOTERS)
    ratio, most = (0.0, None) if exhaustive else (_RIVAL_RATIO, _MOST_RIVALS)
    rivals = list(islice(distinct_proposals(voters, poses, distance, _APART * distance, ratio), most))
    ranked = _by_overlap(clouds, voters, rivals, distance, runtime) if len(rivals) > 1 else []
    for pose in (*ranked, *(rival.pose for rival in rivals), *poses):
        if admits(fitted := refit(matches, exactly_rigid(pose), distance)):
            return fitted
    return None


def refit(matches: PointMatches, pose: np.ndarray, distance: float) -> np.ndarray:
    """In double precision, and on all the matches; the graph has seen only a shortlist."""
    matches = matches.rows(matches.squared_misses(pose) < (3 * distance) ** 2)
    for reach in _REFIT_REACHES * distance:
        misses = matches.squared_misses(pose) / reach**2
        if np.count_nonzero(misses < 1) < 3:
            break
        weights = np.square(np.maximum(1 - misses, 0))
        source, target = (np.average(ends, axis=0, weights=weights) for ends in matches[:2])
        covariance = (matches.target - target).T @ (weights[:, None] * (matches.source - source))
        left, _, right = np.linalg.svd(covariance)
        turn = left * [1, 1, np.linalg.det(left @ right)] @ right
        pose = make_pose(turn, target - turn @ source)
    return pose


def inlier_probabilities(
    matches: PointMatches, by_network: np.ndarray, pose: np.ndarray | None, distance: float
) -> np.ndarray:
    """A match's fit to the pose, as far as the network believes in that pose; else the network's own view."""
    if pose is None:
        return by_network
    fits = expit((1 - np.sqrt(matches.squared_misses(pose)) / distance) / _BLUR)
    belief = np.sort(by_network * fits)[-min(_WITNESSES, len(fits)) :].mean()
    return belief * fits + (1 - belief) * by_network


def _by_overlap(
    clouds: tuple[np.ndarray, np.ndarray],
    matches: PointMatches,
    proposals: list[Proposal],
    distance: float,
    runtime: Runtime,
) -> list[np.ndarray]:
    """The poses after a short ICP, the best first; none if the clouds are too sparse to have surfaces."""
    try:
        source, target = both(
            lambda: PreparedCloud(clouds[0]), lambda: PreparedCloud(clouds[1]), runtime.threads
        )
    except CloudError:
        return []
    fine_voxel, _, coarse_voxel = shared_voxels([source.surface, target.surface], BUDGETS, 1.0)
    here, there = source.surface.centre, target.surface.centre
    centred = (
        Proposal(make_pose(shift=-there) @ pose @ make_pose(shift=here), probes - here)
        for pose, probes in proposals
    )
    candidates = Candidates(source, target, fine_voxel, coarse_voxel)
    candidates.examine(centred, len(proposals), 0.0)
    candidates.count_votes(
        matches._replace(source=matches.source - here, target=matches.target - there), distance
    )
    return [
        make_pose(shift=there) @ c.pose @ make_pose(shift=-here)
        for c in rank(candidates, runtime.model.card.verdict)
    ]
