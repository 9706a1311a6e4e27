"""Finds candidate poses in rounds of growing effort, and gathers the evidence for each."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.contact import Contact, measure_contact
from o3d_lepard.icp import polish_pose
from o3d_lepard.matcher import LepardMatcher, Look, PointMatches
from o3d_lepard.poses import exactly_rigid, move, rms_gap
from o3d_lepard.sheet import Sheet, every_nth

type Effort = Literal["fast", "auto", "thorough"]


class Round(NamedTuple):
    shares: tuple[float, ...]  # of the point budgets: one more look for each, on a voxel grid of its own
    candidates: int  # the most new ones to examine


_FIRST_ROUNDS = (Round((0.35,), 3), Round((0.6,), 4), Round((1.0,), 6), Round((0.45, 0.8), 10))
ROUNDS: dict[Effort, tuple[Round, ...]] = {
    "fast": _FIRST_ROUNDS[:1],
    "auto": _FIRST_ROUNDS,
    "thorough": (*_FIRST_ROUNDS, Round((0.7, 1.0, 1.0), 16)),
}

_MATCHES_PER_LOOK = 192
_SEEDS_PER_LOOK = 40
_LEAST_SUPPORT_RATIO = 0.12  # to the best proposal's
# Lengths in coarse voxels.
_TOLERANCE = 0.7
_INLIER = 1.05
_SAME_POSE = 1.0


class Candidate(NamedTuple):
    """Poses are between the two centred surfaces."""

    proposal: np.ndarray  # from the matches alone
    pose: np.ndarray  # after a short ICP
    drift: float  # from the one to the other, at the supporting matches, in coarse voxels
    contact: Contact
    probes: np.ndarray  # source points at which it is compared with other poses
    proposal_support: float = 0.0  # the confidence of the matches that it explains, per look
    support: float = 0.0


class PoseSearch:
    def __init__(self, matcher: LepardMatcher, source: PreparedCloud, target: PreparedCloud) -> None:
        self._matcher, self._source, self._target = matcher, source, target
        self.fine_voxel, _, self.coarse_voxel = matcher.voxels(source, target, 1.0)
        self.looks: list[Look] = []
        self._candidates: list[Candidate] = []

    def rounds(self, effort: Effort) -> Iterator[list[Candidate]]:
        """All the candidates so far, after each round. The caller stops when it has seen enough."""
        grid = 0
        for shares, count in ROUNDS[effort]:
            for share in shares:
                if look := self._matcher.look(self._source, self._target, share, grid):
                    self.looks.append(look)
                grid += 1
            if self.looks:
                self._add_candidates(count)
                yield self._candidates

    def agree(self, candidate: Candidate, pose: np.ndarray) -> bool:
        return bool(rms_gap(candidate.probes, candidate.pose, pose) < _SAME_POSE * self.coarse_voxel)

    def _add_candidates(self, count: int) -> None:
        pooled = zip(*(look.matches.best(_MATCHES_PER_LOOK) for look in self.looks), strict=True)
        matches = PointMatches(*map(np.concatenate, pooled)).best(None)
        voxel = float(np.mean([look.voxels[-1] for look in self.looks]))
        seeds = np.linspace(0, 0.6 * len(matches.source), _SEEDS_PER_LOOK * len(self.looks)).astype(np.int64)
        proposals, support = self._matcher.propose(matches, _TOLERANCE * voxel, seeds)
        order = np.argsort(-support, kind="stable")
        proposals = proposals[order[support[order] >= _LEAST_SUPPORT_RATIO * support.max()]]

        def votes(pose: np.ndarray) -> np.ndarray:
            misses = np.square(move(matches.source, pose) - matches.target).sum(1) / (_INLIER * voxel) ** 2
            return matches.confidence * np.maximum(1 - misses, 0) / len(self.looks)

        found = list(self._candidates)
        while len(proposals) and len(found) < len(self._candidates) + count:
            proposal = proposals[0]
            weights = votes(proposal)
            probes = matches.source[
                np.argsort(-weights, kind="stable")[: np.clip(np.count_nonzero(weights), 3, 32)]
            ]
            # The spread of all the matches tells apart poses that differ by a turn about these few.
            probes = np.r_[probes, every_nth(matches.source, 4)]
            proposals = proposals[1:][rms_gap(probes, proposals[1:], proposal) > _SAME_POSE * voxel]
            if not any(rms_gap(probes, old.proposal, proposal) < _SAME_POSE * voxel / 2 for old in found):
                found.append(self._examine(proposal, probes))
        self._candidates = [
            c._replace(proposal_support=votes(c.proposal).sum(), support=votes(c.pose).sum()) for c in found
        ]

    def _examine(self, proposal: np.ndarray, probes: np.ndarray) -> Candidate:
        unit = self.coarse_voxel
        spacing = max(1.3 * self.fine_voxel, unit / 3)
        source, target = Sheet.of(self._source, spacing), Sheet.of(self._target, spacing)
        pose = polish_pose(source, target, exactly_rigid(proposal), unit)
        contact = measure_contact(source, target, pose)
        return Candidate(proposal, pose, float(rms_gap(probes, proposal, pose)) / unit, contact, probes)
