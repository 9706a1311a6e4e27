"""From an estimator's poses to distinct candidates, each with the evidence for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.contact import Contact, measure_contact
from o3d_lepard.icp import polish_pose
from o3d_lepard.matches import PointMatches
from o3d_lepard.poses import exactly_rigid, rms_gap
from o3d_lepard.sheet import Sheet, every_nth


class Proposal(NamedTuple):
    pose: np.ndarray  # from the matches alone
    probes: np.ndarray  # source points at which it is compared with other poses


class Candidate(NamedTuple):
    """Poses are between the two centred surfaces."""

    proposal: Proposal
    pose: np.ndarray  # after a short ICP
    drift: float  # from the one to the other, at the probes, in coarse voxels
    contact: Contact
    eligible: bool = True  # else it is there only to cast doubt on the others
    proposal_support: float = 0.0  # the confidence of the matches that it explains, per look
    support: float = 0.0
    lead: float = 1.0  # its support over the best candidate's


def votes(matches: PointMatches, pose: np.ndarray, distance: float) -> np.ndarray:
    """By match, for one pose or a stack of them."""
    return matches.confidence * np.maximum(1 - matches.squared_misses(pose) / distance**2, 0)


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
    found: list[Candidate] = field(default_factory=list)

    def examine(self, proposals: Iterator[Proposal], count: int, apart: float, eligible: bool = True) -> None:
        """Adds the first few that are new."""

        def is_new(new: Proposal) -> bool:
            known = (old.proposal.pose for old in self.found if old.eligible or not eligible)
            return not any(rms_gap(new.probes, pose, new.pose) < apart for pose in known)

        unit = self.coarse_voxel
        spacing = max(1.3 * self.fine_voxel, unit / 3)
        for proposal in islice(filter(is_new, proposals), count):
            source, target = Sheet.of(self.source, spacing), Sheet.of(self.target, spacing)
            pose = polish_pose(source, target, exactly_rigid(proposal.pose), unit)
            drift = float(rms_gap(proposal.probes, proposal.pose, pose)) / unit
            contact = measure_contact(source, target, pose)
            self.found.append(Candidate(proposal, pose, drift, contact, eligible))

    def count_votes(self, matches: PointMatches, distance: float, looks: int = 1) -> None:
        poses = np.reshape([(c.proposal.pose, c.pose) for c in self.found], (-1, 2, 4, 4))
        supports = votes(matches, poses, distance).sum(-1) / looks
        best = supports.max(initial=0) or 1.0
        self.found = [
            candidate._replace(proposal_support=before, support=after, lead=after / best)
            for candidate, (before, after) in zip(self.found, supports.tolist(), strict=True)
        ]

    def agree(self, candidate: Candidate, pose: np.ndarray) -> bool:
        return bool(rms_gap(candidate.proposal.probes, candidate.pose, pose) < self.coarse_voxel)
