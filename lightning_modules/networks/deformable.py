"""The narrow Lepard for bodies, whose left and right limbs look alike.

Normals of either sign hardly tell a shape from its mirror image. Bodies are mostly convex, so their normals
can be turned outwards, and then the near limb differs from the far one, and a left flank from a right one.
"""

from itertools import combinations, combinations_with_replacement

import torch
from torch import Tensor, nn

from o3d_lepard.lightning_modules.networks import geometry
from o3d_lepard.lightning_modules.networks.layers import (
    HEADS,
    EdgeEmbedding,
    FeedForward,
    GeometricAttention,
    Linear,
)
from o3d_lepard.lightning_modules.networks.lepard import NO_PADDING, Encoder, Encoding, Lepard
from o3d_lepard.lightning_modules.networks.matching import Masks
from o3d_lepard.lightning_modules.shapes.regions import REGIONS
from o3d_lepard.model_file import LepardArchitecture
from o3d_lepard.pyramid import Pyramid

_BLOCKS = 2
_VIEW_WEIGHT = 3.0  # of the whole scan's outside, against a point's own bulge
_ARROWS = HEADS + 2  # at each point: where each head looks, the normal, and the scan's outside
_DOTS = torch.tensor(list(combinations_with_replacement(range(_ARROWS), 2))).T.tolist()
_VOLUMES = torch.tensor(list(combinations(range(_ARROWS), 3))).T.tolist()


def outward_normals(cloud: Pyramid[Tensor], encoding: Encoding, real: Tensor) -> Tensor:
    """The coarse points', given the `real` middle ones. In a single view, they face the camera."""
    normals, real = encoding.middle_surfels[..., 3:6], real[..., None]
    bulges = cloud.middle - geometry.take(cloud.middle, cloud.middle_to_middle).mean(2)
    bulges = normals * (bulges * normals).sum(-1, keepdim=True) * real
    outside = bulges.sum(1, keepdim=True) / real.sum(1, keepdim=True).clamp(min=1)
    hints = geometry.take(bulges, cloud.coarse_to_middle).mean(2) + _VIEW_WEIGHT * outside
    normals = encoding.coarse_surfels[..., 3:6]
    return torch.where((hints * normals).sum(-1, keepdim=True) < 0, -normals, normals)


def sided_pair_features(points: Tensor, normals: Tensor, outside: Tensor, real: Tensor) -> Tensor:
    """10 x B x N x N. `outside` is the mean normal, which is short for a body that is seen all around."""
    p, n, v = (geometry.channels_first(own) for own in (points, normals, outside.expand_as(points)))
    offsets, mine, theirs = p[..., None, :] - p[..., None], n[..., None], n[..., None, :]
    squares = (offsets * offsets).sum(0)
    length = (squares + 1e-6).sqrt()
    ways, reach = offsets / length, (1 + length).log()
    rise = (v[..., None] * ways).sum(0)
    sideways = torch.linalg.cross(ways, mine.expand_as(ways), dim=0)
    signed = [(a * b).sum(0) for a, b in ((mine, ways), (theirs, ways), (mine, theirs), (sideways, theirs))]
    signed += [(sideways * v[..., None]).sum(0), rise, rise * reach]
    # EdgeEmbedding expects features that scatter about 0.35.
    return torch.stack([own + 0.35 for own in signed] + [reach / 2, *_walks(squares, real)])


def _walks(squared_gaps: Tensor, real: Tensor) -> list[Tensor]:
    """How likely a short and a long random walk lead from point to point, which no bending changes."""
    steps = (-(2 * squared_gaps).clamp(max=18)).exp() * real[:, None]
    steps, found = steps / (steps.sum(2, keepdim=True) + 1e-20), []
    with torch.autocast(steps.device.type, enabled=False):
        for _ in range(2):
            for _ in range(4):
                steps = steps @ steps
            found.append(1.7 + (steps + 1e-5).log() / 6)
    return found


class SidedBlock(nn.Module):
    """Attention within a cloud, with the angles and the signed volumes between the places it looks at."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.within = GeometricAttention(width)
        self.frame_out = nn.Linear(len(_DOTS[0]) + len(_VOLUMES[0]), width, bias=False)
        self.feed = FeedForward(width, 2 * width)
        # It starts as the identity, so that a rigid model's weights carry over.
        for layer in self.within.plain.out, self.within.pair_out, self.frame_out, self.feed.reduce:
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def forward(
        self, x: Tensor, pairs: Tensor, points: Tensor, arrows: Tensor, valid: Tensor | None
    ) -> Tensor:
        x, weights = self.within.attend(x, pairs, valid)
        with torch.autocast(x.device.type, enabled=False):
            looks = (weights.float() @ points[:, None]).transpose(1, 2) - points[:, :, None]
        arrows = torch.cat([looks * ((looks * looks).sum(-1, keepdim=True) + 1).rsqrt(), arrows], 2)
        dots = (arrows[:, :, _DOTS[0]] * arrows[:, :, _DOTS[1]]).sum(-1)
        a, b, c = (arrows[:, :, own] for own in _VOLUMES)
        volumes = (torch.linalg.cross(a, b) * c).sum(-1)
        return self.feed(x + self.frame_out(torch.cat([2 * dots, 6 * volumes], -1)))


class SidedEncoder(Encoder):
    def __init__(self, fine: int, middle: int, coarse: int) -> None:
        super().__init__(fine, middle, coarse)
        self.sided_pairs = EdgeEmbedding()
        self.sided_blocks = nn.ModuleList(SidedBlock(coarse) for _ in range(_BLOCKS))

    def forward(self, cloud: Pyramid[Tensor], valid: Masks = NO_PADDING) -> Encoding:
        middle_real, real = (
            torch.ones_like(points[..., 0]) if own is None else own.float()
            for points, own in zip((cloud.middle, cloud.coarse), valid, strict=True)
        )
        encoding = super().forward(cloud)
        x, normals = encoding.coarse_features, outward_normals(cloud, encoding, middle_real)
        outside = (normals * real[..., None]).sum(1, keepdim=True) / real.sum(1).clamp(min=1)[:, None, None]
        pairs = self.sided_pairs(sided_pair_features(cloud.coarse, normals, outside, real))
        arrows = torch.stack([normals, outside.expand_as(normals)], 2)
        for block in self.sided_blocks:
            x = block(x, pairs, cloud.coarse, arrows, valid[1])
        return encoding._replace(coarse_features=x.float())


class DeformableLepard(Lepard):
    encoder_type = SidedEncoder

    def __init__(self, architecture: LepardArchitecture) -> None:
        super().__init__(architecture)
        # For training alone: matches reward telling left from right only once both scans can.
        width = architecture.widths[-1]
        self.region_head = nn.Sequential(nn.LayerNorm(width), Linear(width, 3 * REGIONS))
