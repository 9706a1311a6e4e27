"""Ranks poses for matches that the user brings, asking the clouds where the matches leave doubt."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import numpy as np

from o3d_lepard.candidates import Candidates, distinct_proposals
from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.errors import CloudError
from o3d_lepard.evidence import Proposal
from o3d_lepard.matches import BUDGETS, PointMatches
from o3d_lepard.parallel import both
from o3d_lepard.poses import centred, exactly_rigid, make_pose, uncentred
from o3d_lepard.runtime import Runtime
from o3d_lepard.surface import shared_voxels
from o3d_lepard.verdict import judge, rank

_RIVAL_RATIO = 0.4  # a pose with this much of the best one's support is its rival
_MOST_RIVALS = 10, 30  # by round
_MOST_FALLBACKS = 96  # for a caller that refuses all the rivals
_APART = 2.0  # in inlier distances
_MOST_VOTERS = 20_000
# In inlier distances. A wide kernel comes first, because it leads nearby starts to one optimum.
_REFIT_REACHES = np.repeat([1.6, 1.2], [12, 8])


def likely_poses(
    clouds: tuple[np.ndarray, np.ndarray],
    matches: PointMatches,
    rounds: Iterable[np.ndarray],
    distance: float,
    runtime: Runtime,
    to_the_end: bool = False,
) -> Iterator[np.ndarray]:
    """Poses fitted to their inliers, the likeliest first.

    `rounds` of poses are taken until one has no rival, or the verdict of `runtime`'s model trusts it.
    """
    voters, poses = matches.best(_MOST_VOTERS), np.empty((0, 4, 4))
    overlap = cache(partial(_Overlap.of, clouds, runtime))
    ranked: list[np.ndarray] = []
    for new_poses, most in zip(rounds, _MOST_RIVALS, strict=False):
        poses = np.r_[poses, new_poses]
        rivals = list(
            islice(distinct_proposals(voters, poses, distance, _APART * distance, _RIVAL_RATIO), most)
        )
        ranked, is_sure = [rival.pose for rival in rivals], True
        if len(rivals) > 1 and (judging := overlap()):
            by_overlap, is_sure = judging.rank(rivals, voters, distance)
            ranked = by_overlap + ranked
        if is_sure and not to_the_end:
            break
    return (refit(matches, exactly_rigid(pose), distance) for pose in (*ranked, *poses[:_MOST_FALLBACKS]))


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


@dataclass
class _Overlap:
    """Compares poses by how the two surfaces meet under them."""

    candidates: Candidates
    weights: Mapping[str, float]

    @classmethod
    def of(cls, clouds: tuple[np.ndarray, np.ndarray], runtime: Runtime) -> _Overlap | None:
        """None if the clouds are too sparse to have surfaces."""
        try:
            source, target = both(
                partial(PreparedCloud, clouds[0]), partial(PreparedCloud, clouds[1]), runtime.threads
            )
        except CloudError:
            return None
        fine_voxel, _, coarse_voxel = shared_voxels([source.surface, target.surface], BUDGETS, 1.0)
        return cls(Candidates(source, target, fine_voxel, coarse_voxel), runtime.model.card.verdict)

    def rank(
        self, proposals: list[Proposal], matches: PointMatches, distance: float
    ) -> tuple[list[np.ndarray], bool]:
        """All the poses so far after a short ICP, the best first, and whether that one is trusted."""
        here, there = self.candidates.source.surface.centre, self.candidates.target.surface.centre
        moved = (Proposal(centred(pose, here, there), probes - here) for pose, probes in proposals)
        self.candidates.examine(moved, len(proposals), distance)
        self.candidates.count_votes(
            matches._replace(source=matches.source - here, target=matches.target - there), distance
        )
        ranked = rank(self.candidates, self.weights)
        poses = [uncentred(candidate.pose, here, there) for candidate in ranked]
        return poses, judge(ranked, self.weights).trusted
