"""Two raw clouds to a pose and its verdict: one look at the full budgets."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from o3d_lepard import evidence
from o3d_lepard.evidence import Candidate, Contact, Context, Proposal
from o3d_lepard.exports.standalone.estimator import in_given_frames, ranked_poses
from o3d_lepard.exports.standalone.icp import Sheet, icp, measure_contact, move
from o3d_lepard.exports.standalone.matchers import Matched, as_given, first_look
from o3d_lepard.exports.standalone.preparation import Prepared, prepare
from o3d_lepard.exports.standalone.thinning import nearest, room_for, thin
from o3d_lepard.lightning_modules.networks.estimation import squared_residuals
from o3d_lepard.lightning_modules.networks.geometry import take
from o3d_lepard.lightning_modules.networks.lepard import Lepard
from o3d_lepard.lightning_modules.networks.matching import matched_points
from o3d_lepard.lightning_modules.networks.narrow_pointdsc import NarrowPointDSC
from o3d_lepard.matches import LEPARD_INLIER, LEPARD_MATCHES
from o3d_lepard.model_file import ModelCard

# Lengths in coarse voxels.
_CANDIDATES = 6
_POLISH_REACHES = (0.8, 0.7, 0.6), (0.5, 0.4, 0.35)  # a search for each row
_POLISH_PROBES, _CONTACT_PROBES, _LAST_PROBES = 400, 500, 2000
_SHEET_SHARE = 0.7  # of the fine budget
_NORMAL_NEIGHBOURS = 10
_LAST_NOISE = 0.2  # in fine voxels


class Registered(NamedTuple):
    transformation: Tensor
    confidence: Tensor
    trusted: Tensor
    source_matches: Tensor
    target_matches: Tensor
    match_confidences: Tensor


class Registration(nn.Module):
    def __init__(self, lepard: Lepard, card: ModelCard, pointdsc: NarrowPointDSC) -> None:
        super().__init__()
        self.lepard, self.card, self.pointdsc = lepard, card, pointdsc

    def forward(self, source: Tensor, target: Tensor) -> Registered:
        prepared = prepare(source, target, self.card.architecture.budgets)
        (own, other), similarity = prepared.pyramid.coarse.chunk(2), first_look(self.lepard, prepared)[0]
        matches = Matched(*matched_points(similarity, own, other, LEPARD_MATCHES))
        scaled = matches.source / LEPARD_INLIER, matches.target / LEPARD_INLIER
        poses = ranked_poses(self.pointdsc, *scaled, matches.confidence).poses
        poses = poses * torch.tensor([[1, 1, 1, LEPARD_INLIER]] * 3 + [[1, 1, 1, 1]])
        candidates = _examine(prepared, matches, _distinct(matches, poses), self.card.architecture.budgets[0])
        best, confidence = _judge(candidates, matches, self.card.verdict)
        confidence = confidence * prepared.is_usable.float()
        here, there = prepared.centres.chunk(2)
        pose = in_given_frames(_refined(prepared, best), here, there, prepared.unit)
        pose = torch.where(prepared.is_usable[:, None, None], pose, torch.eye(4))
        return Registered(pose, confidence, confidence > evidence.TRUSTED_ABOVE, *as_given(matches, prepared))


def _votes(matches: Matched, poses: Tensor, distance: float = LEPARD_INLIER) -> Tensor:
    misses = squared_residuals(matches.source, matches.target, poses)
    return evidence.match_votes(matches.confidence[:, None], misses, distance)


def _probe_shares(votes: Tensor) -> Tensor:
    """Mostly a pose's own matches. The rest tell apart poses that differ by a turn about those."""
    own = (votes > 0).float()
    shares = own / own.sum(-1, keepdim=True).clamp(min=1) + 0.125 / votes.shape[-1]
    return shares / shares.sum(-1, keepdim=True)


def _squared_gaps(shares: Tensor, own: Tensor, others: Tensor) -> Tensor:
    """Between the places of the matches' source ends under two poses."""
    return (((own - others) ** 2).sum(-1) * shares).sum(-1)


def _distinct(matches: Matched, poses: Tensor) -> Proposal:
    """The best supported poses that differ, with their probes as shares of the matches."""
    votes, places = _votes(matches, poses), move(matches.source, poses)
    support, shares, chosen = votes.sum(-1), _probe_shares(votes), []
    for _ in range(_CANDIDATES):
        chosen.append(best := support.argmax(1, keepdim=True))
        gaps = _squared_gaps(take(shares, best), _rows(places, best), places)
        support = torch.where(gaps > LEPARD_INLIER**2, support, -1)
    return Proposal(_rows(poses, rows := torch.cat(chosen, 1)), take(shares, rows))


def _examine(prepared: Prepared, matches: Matched, proposal: Proposal, budget: int) -> Candidate:
    fine, _, coarse = prepared.pyramid.voxels.unbind(1)
    spacing = evidence.sheet_spacing(fine, coarse, torch)
    thinned = thin(prepared.surface, spacing, room_for(_SHEET_SHARE * budget))
    source, target = Sheet.of(thinned, nearest(thinned.points, thinned, _NORMAL_NEIGHBOURS)).halves()
    poses = proposal.pose
    for reaches in _POLISH_REACHES:
        poses = icp(source.first(_POLISH_PROBES), target, poses, reaches)
    drift = _squared_gaps(proposal.probes, move(matches.source, proposal.pose), move(matches.source, poses))
    before, after = (_votes(matches, own).sum(-1) for own in (proposal.pose, poses))
    sizes = [sheet.valid.float().sum(1, keepdim=True) for sheet in (source, target)]
    matched = matches.confidence.sum(1, keepdim=True)
    return Candidate(
        proposal,
        poses,
        drift.sqrt(),
        measure_contact(source, target, poses, spacing.chunk(2)[0], _CONTACT_PROBES),
        proposal_support=before,
        support=after,
        lead=after / torch.maximum(before, after).amax(1, keepdim=True).clamp(min=1e-9),
        stretch=evidence.stretches(*matches[:2], _votes(matches, poses, 2 * LEPARD_INLIER), torch),
        context=Context(torch.ones(1), matched, torch.minimum(*sizes), torch.maximum(*sizes)),
    )


def _judge(candidates: Candidate, matches: Matched, weights: Mapping[str, float]) -> tuple[Tensor, Tensor]:
    """The best pose (B x 1 x 4 x 4) and its confidence, by the rules of `o3d_lepard.verdict`."""
    scores, places = evidence.score(candidates, weights, torch), move(matches.source, candidates.pose)
    # The margin breaks ties, such as between copies of one pose.
    ordered = scores - 1e-3 * torch.arange(_CANDIDATES)
    agree = _squared_gaps(candidates.proposal.probes[:, None], places[:, :, None], places[:, None]) < 1
    is_kept = (agree & (ordered[:, None] > ordered[..., None])).float().sum(-1) < 1
    shares = torch.cat([torch.where(is_kept, scores, -1e4), 0 * scores[:, :1]], 1).softmax(1)
    best = ordered.argmax(1, keepdim=True)
    contact = Contact(*(count.gather(1, best) for count in candidates.contact))
    twins = (
        is_kept & candidates.contact.fits_as_well_as(contact) | (best == torch.arange(_CANDIDATES))
    ).float()
    confidence = (shares[:, :-1] * twins).sum(1) / twins.sum(1)
    capped = confidence.clamp(max=evidence.SLIDING_CONFIDENCE)
    return _rows(candidates.pose, best), torch.where(contact.can_slide[:, 0], capped, confidence)


def _refined(prepared: Prepared, pose: Tensor) -> Tensor:
    neighbours = prepared.pyramid.fine_to_fine[..., :_NORMAL_NEIGHBOURS]
    source, target = Sheet.of(prepared.levels[0], neighbours).halves()
    fine = prepared.pyramid.voxels.chunk(2)[0][:, :1, None]
    return icp(source.first(_LAST_PROBES), target, pose, [fine] * 4, _LAST_NOISE * fine)[:, 0]


def _rows(values: Tensor, rows: Tensor) -> Tensor:
    return take(values.flatten(2), rows).unflatten(2, values.shape[2:])
