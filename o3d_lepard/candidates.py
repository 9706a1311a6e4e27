"""From an estimator's poses to distinct candidates, each with the evidence for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.contact import lie_together, measure_contact
from o3d_lepard.evidence import Candidate, Context, Proposal, match_votes, sheet_spacing, stretches
from o3d_lepard.guess import Guess
from o3d_lepard.icp import polish_pose
from o3d_lepard.matches import PointMatches
from o3d_lepard.poses import exactly_rigid, move, rms_gap
from o3d_lepard.sheet import Sheet, every_nth

_INIT_REACH = 3  # in coarse voxels


def votes(matches: PointMatches, pose: np.ndarray, distance: float) -> np.ndarray:
    """By match, for one pose or a stack of them."""
    return match_votes(matches.confidence, matches.squared_misses(pose), distance)


def distinct_proposals(
    matches: PointMatches, poses: np.ndarray, distance: float, apart: float, least_ratio: float
) -> Iterator[Proposal]:
    """The best supported first, down to `least_ratio` of its support. Poses nearer than `apart` are one."""
    weights = votes(matches, poses, distance)
    support = weights.sum(-1)
    order = np.argsort(-support, kind="stable")
    order = order[support[order] >= least_ratio * support.max(initial=0)]
    while len(order):
        first, order = order[0], order[1:]
        count = np.clip(np.count_nonzero(weights[first]), 3, 32)
        probes = matches.source[np.argsort(-weights[first], kind="stable")[:count]]
        # The spread of all the matches tells apart poses that differ by a turn about these few.
        probes = np.r_[probes, every_nth(matches.source, 4)]
        order = order[rms_gap(probes, poses[order], poses[first]) > apart]
        yield Proposal(poses[first], probes)


@dataclass
class Candidates:
    """One pair's, gathered over any number of rounds."""

    source: PreparedCloud
    target: PreparedCloud
    fine_voxel: float
    coarse_voxel: float
    guess: Guess | None = None
    found: list[Candidate] = field(default_factory=list)

    def examine(self, proposals: Iterator[Proposal], count: int, apart: float, eligible: bool = True) -> None:
        """Adds the first few that are new."""

        def is_new(new: Proposal) -> bool:
            known = (
                old.proposal.pose for old in self.found if not old.given and (old.eligible or not eligible)
            )
            return not any(rms_gap(new.probes, pose, new.pose) < apart for pose in known)

        for proposal in islice(filter(is_new, proposals), count):
            pose = polish_pose(*self.sheets, exactly_rigid(proposal.pose), self.coarse_voxel)
            self.found.append(self._measured(proposal, pose)._replace(eligible=eligible))

    def examine_guess(self) -> None:
        """Adds `init`, and the pose that the clouds arrive in if their surfaces lie together in it."""
        if self.guess is None:
            return
        if lie_together(*self.sheets, self.guess.arrival):
            self.found.append(self._given(self.guess.arrival, self.guess.arrival))
        if (init := self.guess.init) is not None:
            # A wide reach draws in a rough guess, but may pull a good one off a small overlap.
            drawn_in = polish_pose(*self.sheets, init, _INIT_REACH * self.coarse_voxel)
            near, far = both = self._given(init, init), self._given(init, drawn_in)
            self.found += (
                [max(both, key=lambda own: own.contact.flush)] if self.agree(near, far.pose) else both
            )

    @property
    def sheets(self) -> tuple[Sheet, Sheet]:
        spacing = float(sheet_spacing(self.fine_voxel, self.coarse_voxel))
        return Sheet.of(self.source, spacing), Sheet.of(self.target, spacing)

    def allows(self, pose: np.ndarray) -> bool:
        return self.guess is None or self.guess.allows(pose)

    def _given(self, given: np.ndarray, start: np.ndarray) -> Candidate:
        source, target = self.sheets
        pose, probes = polish_pose(source, target, start, self.coarse_voxel), every_nth(source.points, 2000)
        near = target.nearest(move(probes, pose), self.coarse_voxel)[0]
        proposal = Proposal(given, every_nth(probes[near] if len(near) > 3 else probes, 32))
        return self._measured(proposal, pose)._replace(given=True)

    def _measured(self, proposal: Proposal, pose: np.ndarray) -> Candidate:
        drift = float(rms_gap(proposal.probes, proposal.pose, pose)) / self.coarse_voxel
        return Candidate(proposal, pose, drift, measure_contact(*self.sheets, pose))

    def count_votes(self, matches: PointMatches, distance: float, looks: int = 1) -> None:
        poses = np.reshape([(c.proposal.pose, c.pose) for c in self.found], (-1, 2, 4, 4))
        supports = votes(matches, poses, distance).sum(-1) / looks
        best = supports.max(initial=0) or 1.0
        sizes = sorted(len(sheet.points) for sheet in self.sheets)
        context = Context(looks, matches.confidence.sum() / looks, *sizes)
        stretched = stretches(*matches[:2], votes(matches, poses[:, 1], 2 * distance)).tolist()
        self.found = [
            own._replace(
                proposal_support=before, support=after, lead=after / best, stretch=stretch, context=context
            )
            for own, (before, after), stretch in zip(self.found, supports.tolist(), stretched, strict=True)
        ]

    def agree(self, candidate: Candidate, pose: np.ndarray) -> bool:
        return bool(rms_gap(candidate.proposal.probes, candidate.pose, pose) < self.coarse_voxel)
