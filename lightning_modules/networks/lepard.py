"""The narrow Lepard: point convolutions, attention, matching, repositioning and matching again.

Until the source is repositioned, the network sees only pair features, so no rotation can confuse it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from o3d_lepard.lightning_modules.networks import geometry
from o3d_lepard.lightning_modules.networks.layers import (
    EDGE_WIDTH,
    Attention,
    EdgeEmbedding,
    FeedForward,
    GeometricAttention,
    Linear,
    PointConv,
    interpolate,
    rotary_angles,
)
from o3d_lepard.lightning_modules.networks.matching import Masks, MatchHead, Similarity
from o3d_lepard.model_file import LepardArchitecture
from o3d_lepard.pyramid import Pyramid

NO_PADDING = (None, None)


class Encoding(NamedTuple):
    """What one cloud's convolutions give, before it meets a partner."""

    coarse_surfels: Tensor
    coarse_features: Tensor
    middle_surfels: Tensor
    middle_features: Tensor
    middle_to_middle: Tensor  # these two are the pyramid's
    voxels: Tensor


class Encoder(nn.Module):
    def __init__(self, fine: int, middle: int, coarse: int) -> None:
        super().__init__()
        self.edges = nn.ModuleList(EdgeEmbedding() for _ in range(5))
        self.start = Linear(2 * EDGE_WIDTH, fine)
        self.fine = PointConv(fine, fine)
        self.to_middle = PointConv(fine, middle, strided=True)
        self.middle = nn.ModuleList(PointConv(middle, middle) for _ in range(2))
        self.to_coarse = PointConv(middle, coarse, strided=True)
        self.coarse = PointConv(coarse, coarse)

    def forward(self, cloud: Pyramid[Tensor], valid: Masks = NO_PADDING) -> Encoding:
        """`valid` (middle, coarse) is for subclasses; no real point links to padding."""
        fine = geometry.make_surfels(cloud.fine, geometry.take(cloud.fine, cloud.fine_to_fine[..., :10]))
        middle = geometry.make_surfels(
            cloud.middle, geometry.take(cloud.fine, cloud.middle_to_fine[..., :12])
        )
        coarse = geometry.make_surfels(
            cloud.coarse, geometry.take(cloud.middle, cloud.coarse_to_middle[..., :8])
        )
        fine_voxel, middle_voxel, coarse_voxel = cloud.voxels[:, :, None, None].unbind(1)

        edges = self.edges[0](geometry.neighbour_features(fine, fine, cloud.fine_to_fine, fine_voxel))
        x = self.start(torch.cat([edges.mean(-2), edges.amax(-2)], -1))
        x = self.fine(x, cloud.fine_to_fine, edges)

        edges = self.edges[1](geometry.neighbour_features(middle, fine, cloud.middle_to_fine, fine_voxel))
        x = self.to_middle(x, cloud.middle_to_fine, edges)
        edges = self.middle_edges(middle, cloud.middle_to_middle, cloud.voxels)
        for conv in self.middle:
            x = conv(x, cloud.middle_to_middle, edges)

        edges = self.edges[3](
            geometry.neighbour_features(coarse, middle, cloud.coarse_to_middle, middle_voxel)
        )
        y = self.to_coarse(x, cloud.coarse_to_middle, edges)
        edges = self.edges[4](
            geometry.neighbour_features(coarse, coarse, cloud.coarse_to_coarse, coarse_voxel)
        )
        y = self.coarse(y, cloud.coarse_to_coarse, edges)
        return Encoding(coarse, y.float(), middle, x, cloud.middle_to_middle, cloud.voxels)

    def middle_edges(self, surfels: Tensor, links: Tensor, voxels: Tensor) -> Tensor:
        return self.edges[2](geometry.neighbour_features(surfels, surfels, links, voxels[:, 1, None, None]))


class InvariantBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.within = GeometricAttention(width)
        self.across = Attention(width)
        self.feed = FeedForward(width, 2 * width)

    def forward(self, features: list[Tensor], pairs: list[Tensor], valid: Masks) -> list[Tensor]:
        x = [self.within(features[side], pairs[side], valid[side]) for side in (0, 1)]
        return [self.feed(self.across(x[own], x[other], valid[other])) for own, other in ((0, 1), (1, 0))]


class RotaryBlock(nn.Module):
    """For clouds that share a frame, where relative positions mean something across them too."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.within = Attention(width)
        self.across = Attention(width)
        self.feed = FeedForward(width, 2 * width)

    def forward(self, features: list[Tensor], points: list[Tensor], valid: Masks) -> list[Tensor]:
        angles = [rotary_angles(cloud, features[0].shape[-1]) for cloud in points]
        x = [self.within(f, f, v, (a, a)) for f, v, a in zip(features, valid, angles, strict=True)]
        return [
            self.feed(self.across(x[own], x[other], valid[other], (angles[own], angles[other])))
            for own, other in ((0, 1), (1, 0))
        ]


class Lepard(nn.Module):
    """`encoder` takes one cloud; `match` and `rematch` take a source and a target, in that order."""

    encoder_type = Encoder

    def __init__(self, architecture: LepardArchitecture) -> None:
        super().__init__()
        fine, middle, coarse = architecture.widths
        self.encoder = self.encoder_type(fine, middle, coarse)
        self.pairs = nn.Sequential(EdgeEmbedding(2 * EDGE_WIDTH), Linear(2 * EDGE_WIDTH, EDGE_WIDTH))
        self.blocks = nn.ModuleList(InvariantBlock(coarse) for _ in range(architecture.blocks))
        self.first_head = MatchHead(coarse, coarse // 2)
        self.repositioned = RotaryBlock(coarse)
        self.second_head = MatchHead(coarse, coarse // 2)
        self.narrow = nn.Sequential(nn.LayerNorm(coarse), Linear(coarse, middle))
        self.decoder = PointConv(middle, middle)
        self.middle_head = MatchHead(middle, 2 * middle // 3)

    def match(
        self, surfels: list[Tensor], features: list[Tensor], valid: Masks = NO_PADDING
    ) -> tuple[Similarity, list[Tensor]]:
        """The coarse points' similarity, which rests on no pose, and their features after attention."""
        pairs = [self.pairs(geometry.all_pair_features(cloud)) for cloud in surfels]
        for block in self.blocks:
            features = block(features, pairs, valid)
        return self.first_head(*features, valid), features

    def encode_and_match(
        self,
        source: Pyramid[Tensor],
        target: Pyramid[Tensor],
        valid: Masks = NO_PADDING,
        middle_valid: Masks = NO_PADDING,
    ) -> tuple[Similarity, list[Encoding]]:
        clouds = [self.encoder(own, (middle_valid[k], valid[k])) for k, own in enumerate((source, target))]
        return self.match_encodings(clouds, valid)

    def match_encodings(self, clouds: list[Encoding], valid: Masks) -> tuple[Similarity, list[Encoding]]:
        """Also gives the clouds as `rematch` takes them."""
        first, features = self.match(
            [c.coarse_surfels for c in clouds], [c.coarse_features for c in clouds], valid
        )
        return first, [
            cloud._replace(coarse_features=own) for cloud, own in zip(clouds, features, strict=True)
        ]

    def rematch(
        self,
        clouds: list[Encoding],
        placed: Tensor,
        coarse_valid: Masks = NO_PADDING,
        middle_valid: Masks = NO_PADDING,
    ) -> tuple[Similarity, Similarity]:
        """Coarse and middle similarity with the source's coarse points `placed` among the target's.

        These confirm the placing, right or wrong, so they are no evidence for it.
        """
        target = clouds[1].coarse_surfels[..., :3]
        features = self.repositioned(
            [cloud.coarse_features for cloud in clouds], [placed, target], coarse_valid
        )
        decoded = [self._decode(*side) for side in zip(clouds, features, coarse_valid, strict=True)]
        return self.second_head(*features, coarse_valid), self.middle_head(*decoded, middle_valid)

    def _decode(self, cloud: Encoding, features: Tensor, valid: Tensor | None) -> Tensor:
        gaps = geometry.squared_distances(cloud.middle_surfels[..., :3], cloud.coarse_surfels[..., :3])
        if valid is not None:
            gaps = gaps.masked_fill(~valid[:, None], torch.inf)
        x = cloud.middle_features + interpolate(self.narrow(features), gaps)
        edges = self.encoder.middle_edges(cloud.middle_surfels, cloud.middle_to_middle, cloud.voxels)
        return self.decoder(x, cloud.middle_to_middle, edges)
