"""The shipped PointDSC: it sees only distances, in units of the inlier distance, so any sensor will do.

A stage of linear cost shortlists the matches, and the nonlocal blocks work on the shortlist alone.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from o3d_lepard.lightning_modules.networks.estimation import spatial_consistency
from o3d_lepard.lightning_modules.networks.geometry import channels_first, take
from o3d_lepard.lightning_modules.networks.layers import Linear
from o3d_lepard.lightning_modules.networks.pointdsc import confidence_head, feature_similarity
from o3d_lepard.match_graph import MatchGraph
from o3d_lepard.model_file import PointDSCArchitecture

_EDGE_FEATURES = 6
_LOCAL_WIDTH = 16
_LOCAL_ROUNDS = 2
_POWER_STEPS = 4
_STATISTICS = 6


class Shortlist(NamedTuple):
    local_logits: Tensor  # B x N, for all the matches
    rows: Tensor  # B x M: those on the shortlist, to which the rest belongs
    features: Tensor  # of unit length
    logits: Tensor
    second_order: Tensor  # B x M x M


class LocalStage(nn.Module):
    """Judges each match by whether it keeps its distances to the matches next to it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(_EDGE_FEATURES, _LOCAL_WIDTH)
        self.start = Linear(_LOCAL_WIDTH + 1, _LOCAL_WIDTH, relu=True)
        self.rounds = nn.ModuleList(
            nn.Sequential(Linear(2 * _LOCAL_WIDTH, 32, relu=True), Linear(32, _LOCAL_WIDTH))
            for _ in range(_LOCAL_ROUNDS)
        )
        self.head = Linear(_LOCAL_WIDTH, 1)

    def forward(self, graph: MatchGraph[Tensor]) -> tuple[Tensor, Tensor]:
        links = graph.neighbours.mT  # the neighbour comes first, so that the means run over long rows
        ends = torch.cat([graph.source, graph.target], -1)
        offsets = channels_first(take(ends, links) - ends[:, None])
        lengths = (offsets * offsets).unflatten(0, (2, 3)).sum(1).sqrt()
        shorter, stretch = lengths.amin(0), (lengths[0] - lengths[1]).abs()
        apart = shorter.clamp(max=1)  # two matches that share an end say nothing about each other
        fits = [apart * (1 - stretch / tolerance).relu() for tolerance in (0.3, 1.0)]
        described = torch.stack(
            [apart, (1 + shorter).log(), stretch.clamp(max=3), *fits, fits[1] * shorter / 3]
        )
        edges = torch.addmm(self.embed.bias, described.flatten(1).T, self.embed.weight.T).relu()
        edges = edges.unflatten(0, links.shape)
        x = self.start(torch.cat([edges.mean(1), graph.confidence[..., None].sqrt()], -1))
        for update in self.rounds:
            x = x + update(torch.cat([x, (edges * take(x, links)).mean(1)], -1))
        return x, self.head(x)[..., 0].float()


class SecondOrderBlock(nn.Module):
    """A nonlocal block that attends to the matches with which it shares many consistent ones."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.value, self.weight = Linear(width, width), Linear(width, width)
        self.message = nn.Sequential(Linear(3 * width, 2 * width, relu=True), Linear(2 * width, width))

    def forward(self, x: Tensor, second_order: Tensor) -> Tensor:
        # Each channel has its own attention, set by the key alone: one product, and no N x N softmax.
        normed = self.norm(x)
        weights = (3 * self.weight(normed).tanh()).exp()
        sums, mass = (second_order @ torch.cat([weights * self.value(normed), weights], -1)).chunk(2, -1)
        mass = mass.clamp(min=1e-3)
        return x + self.message(torch.cat([normed, sums / mass, mass.log() / 2], -1))


class NarrowPointDSC(nn.Module):
    def __init__(self, architecture: PointDSCArchitecture) -> None:
        super().__init__()
        width, self.shortlist = architecture.width, architecture.shortlist
        self.local = LocalStage()
        self.start = Linear(_LOCAL_WIDTH + _STATISTICS, width)
        self.blocks = nn.ModuleList(SecondOrderBlock(width) for _ in range(architecture.blocks))
        self.norm, self.describe = nn.LayerNorm(width), Linear(width, width)
        self.head = confidence_head(width)
        self.feature_tolerance = nn.Parameter(torch.ones(1))

    def forward(self, graph: MatchGraph[Tensor]) -> Shortlist:
        local, local_logits = self.local(graph)
        rows = local_logits.topk(torch.sym_min(local_logits.shape[1], self.shortlist)).indices
        with torch.no_grad():
            second_order, statistics = _second_order(take(graph.source, rows), take(graph.target, rows))
        x = self.start(torch.cat([take(local, rows), statistics], -1))
        for block in self.blocks:
            x = block(x, second_order)
        x = self.norm(x)
        features = F.normalize(self.describe(x).float(), dim=-1)
        return Shortlist(local_logits, rows, features, self.head(x)[..., 0].float(), second_order)

    def similarity(self, features: Tensor) -> Tensor:
        return feature_similarity(features, self.feature_tolerance)


def _second_order(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """How much two consistent matches' partners coincide (SC2-PCR), and what that says of each match."""
    consistency = spatial_consistency(source, target, 1.0)
    degrees = consistency.sum(-1)
    # Matches in a crowded place have many partners by chance, so each counts for less.
    scales = degrees.rsqrt()
    shared = (consistency @ consistency).float() * scales[:, None] * scales[..., None]
    second_order = consistency * shared * shared
    centralities = [second_order.sum(1)]
    for _ in range(_POWER_STEPS):
        last = centralities[-1][:, None]
        centralities.append(((last / last.amax(-1, keepdim=True)) @ second_order)[:, 0].float())
    shares = degrees / degrees.shape[1]
    statistics = torch.stack([degrees, shares, *(centralities[k] for k in (0, 1, 2, -1))], -1)
    return second_order, statistics.clamp(min=1e-3).log() / 2
