"""PointDSC with its neighbour search, and the self-contained graph from matches to a pose."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from o3d_lepard.evidence import inlier_probabilities, match_votes
from o3d_lepard.exports.standalone.icp import make_poses
from o3d_lepard.exports.standalone.preparation import even_rows, finite_rows, median
from o3d_lepard.exports.standalone.thinning import GOLDEN, Cloud, nearest
from o3d_lepard.lightning_modules.networks.estimation import fit_poses, squared_residuals
from o3d_lepard.lightning_modules.networks.narrow_pointdsc import NarrowPointDSC
from o3d_lepard.lightning_modules.networks.spectral import Estimate, estimate_narrow, refine_on_matches
from o3d_lepard.match_graph import NEIGHBOURS, MatchGraph

FEWEST_MATCHES = 3
SEEN_MATCHES = 5120  # by the network; all of them count for the pose's last fits
_FARTHEST = 1e4  # in inlier distances
_SAMPLE = 512
_REFITS = 3


class Estimated(NamedTuple):
    transformation: Tensor
    inlier_probabilities: Tensor


def ranked_poses(network: NarrowPointDSC, source: Tensor, target: Tensor, confidence: Tensor) -> Estimate:
    """From centred matches in inlier distances."""
    ends = torch.cat([source, target], -1)
    neighbours = nearest(ends, Cloud(ends, confidence >= 0), NEIGHBOURS + 1)[..., 1:]
    return estimate_narrow(network, MatchGraph(source, target, confidence, neighbours))


def in_given_frames(pose: Tensor, here: Tensor, there: Tensor, unit: Tensor) -> Tensor:
    """From a pose (B x 4 x 4) between clouds that were centred and divided by `unit`."""
    turn = pose[:, :3, :3]
    return make_poses(turn, pose[:, :3, 3] * unit[:, None] + there - (turn @ here[..., None])[..., 0])


class Estimation(nn.Module):
    def __init__(self, pointdsc: NarrowPointDSC) -> None:
        super().__init__()
        self.pointdsc = pointdsc

    def forward(self, source: Tensor, target: Tensor, inlier_distance: Tensor) -> Estimated:
        given, unit = torch.cat([source, target], -1), inlier_distance.abs().clamp(min=1e-18)
        sample, valid = finite_rows(given.index_select(1, even_rows(given, _SAMPLE)))
        centres = median(sample.mT, valid)
        padded = torch.cat([given, torch.full((len(given), SEEN_MATCHES, 6), torch.inf)], 1)
        scaled = (padded - centres[:, None]) / unit[:, None, None]
        valid, numbers = scaled.abs().sum(-1) < _FARTHEST, torch.arange(scaled.shape[1]).double()
        # Unused rows lie far off, and keep their distance to nothing.
        spread = (numbers * GOLDEN - (numbers * GOLDEN).floor()).float()
        rows = (valid.float() + spread).topk(SEEN_MATCHES).indices
        off = (1 + spread)[:, None] * (5 * _FARTHEST * torch.tensor([1.0, 0, 0, 0, 9, 0]))
        ends = torch.where(valid[..., None], scaled, off)
        own, other = ends.gather(1, rows[..., None].expand(-1, -1, 6)).chunk(2, -1)
        poses, seen = ranked_poses(self.pointdsc, own, other, valid.float().gather(1, rows))
        own, other = ends.chunk(2, -1)
        # A handful of matches is too few for the network, and one fit to them all may do better.
        poses = torch.cat([poses[:, :1], fit_poses(own, other, valid.float()[:, None])], 1)
        support = match_votes(valid.float()[:, None], squared_residuals(own, other, poses), 1.0).sum(-1)
        pose = torch.where((support[:, 1] > support[:, 0])[:, None, None], poses[:, 1], poses[:, 0])
        pose = refine_on_matches(own, other, pose[:, None], 1.0, _REFITS)
        by_network = (0 * valid.float()).scatter(1, rows, seen)
        chances = inlier_probabilities(squared_residuals(own, other, pose)[:, 0].sqrt(), by_network, torch)
        pose = in_given_frames(pose[:, 0], centres[:, :3], centres[:, 3:], unit)
        is_usable = valid.float().sum(1, keepdim=True) >= FEWEST_MATCHES
        pose = torch.where(is_usable[..., None], pose, torch.eye(4))
        return Estimated(pose, (chances * (valid & is_usable).float())[:, :-SEEN_MATCHES])
