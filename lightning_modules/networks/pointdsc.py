"""PointDSC's network: a feature and an inlier logit for each match, from the matches that agree with it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from o3d_lepard.lightning_modules.networks.layers import Linear

_HEAD_WIDTH = 32


class MatchFeatures(NamedTuple):
    features: Tensor  # B x N x D, of unit length
    logits: Tensor  # B x N


class _NormedLinear(nn.Module):
    def __init__(self, given: int, width: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(given, width), nn.BatchNorm1d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x.flatten(0, 1))).relu().unflatten(0, x.shape[:2])


class NonlocalBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.enter = _NormedLinear(width, width)
        self.query, self.key, self.value = (Linear(width, width) for _ in range(3))
        self.message = nn.Sequential(
            _NormedLinear(width, half), _NormedLinear(half, half), Linear(half, width)
        )

    def forward(self, x: Tensor, consistency: Tensor) -> Tensor:
        x = self.enter(x)
        scores = (self.query(x) * x.shape[-1] ** -0.5) @ self.key(x).mT
        # A factor, not a mask: an inconsistent match scores zero, and still takes part.
        return x + self.message((consistency * scores).softmax(-1) @ self.value(x))


class PointDSC(nn.Module):
    """The defaults are the published size."""

    def __init__(self, width: int = 128, blocks: int = 12) -> None:
        super().__init__()
        self.start = Linear(6, width)
        self.blocks = nn.ModuleList(NonlocalBlock(width) for _ in range(blocks))
        self.head = confidence_head(width)
        self.feature_tolerance = nn.Parameter(torch.ones(1))

    def forward(self, source: Tensor, target: Tensor, consistency: Tensor) -> MatchFeatures:
        """For matches (B x N x 3 each) and their `spatial_consistency`."""
        ends = torch.cat([source, target], -1)
        x = self.start(ends - ends.mean(1, keepdim=True))
        for block in self.blocks:
            x = block(x, consistency)
        return MatchFeatures(F.normalize(x, dim=-1), self.head(x)[..., 0])

    def similarity(self, features: Tensor) -> Tensor:
        return feature_similarity(features, self.feature_tolerance)


def confidence_head(width: int) -> nn.Module:
    return nn.Sequential(
        Linear(width, _HEAD_WIDTH, relu=True),
        Linear(_HEAD_WIDTH, _HEAD_WIDTH, relu=True),
        Linear(_HEAD_WIDTH, 1),
    )


def feature_similarity(features: Tensor, tolerance: Tensor) -> Tensor:
    """... x N x N, from 0 to 1, with a zero diagonal."""
    alike = (1 - (1 - features @ features.mT) / tolerance**2).clamp(0, 1)
    return alike * (1 - torch.eye(features.shape[-2], device=features.device))
