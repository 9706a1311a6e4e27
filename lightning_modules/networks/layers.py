"""Point convolutions and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from o3d_lepard.lightning_modules.networks.geometry import PAIR_FEATURES, take

EDGE_WIDTH = 16
HEADS = 4
_KERNELS = 8
_MASKED = -1e4


def masked(scores: Tensor, valid: Tensor | None) -> Tensor:
    """Takes padding out of a softmax. Unpadded clouds have no mask."""
    return scores if valid is None else scores + (~valid).to(scores.dtype) * _MASKED


class Linear(nn.Linear):
    """On flattened rows, the product, its bias and a ReLU after it export as one operator."""

    def __init__(self, given: int, width: int, relu: bool = False) -> None:
        super().__init__(given, width)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x.flatten(0, -2))
        return (y.relu() if self.relu else y).unflatten(0, x.shape[:-1])


class EdgeEmbedding(nn.Linear):
    """From pair features (10 x ...) to learned ones (... x width)."""

    def __init__(self, width: int = EDGE_WIDTH) -> None:
        super().__init__(PAIR_FEATURES, width)

    def forward(self, features: Tensor) -> Tensor:
        # Standardising as 2 * features - 0.7 costs nothing once it is folded into the weights.
        bias = self.bias - 0.7 * self.weight.sum(1)
        embedded = torch.addmm(bias, features.flatten(1).T, 2 * self.weight.T).relu()
        return embedded.unflatten(0, features.shape[1:])


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = Linear(width, hidden, relu=True)
        self.reduce = Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.reduce(self.expand(self.norm(x)))


class PointConv(nn.Module):
    """KPConv in a residual bottleneck, with kernel influences learned from the edges' pair features."""

    def __init__(self, given: int, width: int, strided: bool = False) -> None:
        super().__init__()
        inner = max(16, width // 3)
        self.strided = strided
        self.norm = nn.LayerNorm(given)
        self.enter = Linear(given, inner, relu=True)
        self.influence = Linear(EDGE_WIDTH, _KERNELS)
        self.mix = Linear(inner * _KERNELS, width)
        self.skip = Linear(given, width) if given != width else nn.Identity()
        self.feed = FeedForward(width, width)

    def forward(self, x: Tensor, links: Tensor, edges: Tensor) -> Tensor:
        gathered = self.influence(edges).mT @ take(self.enter(self.norm(x)) / 4, links)
        kept = take(x, links[..., :4]).mean(-2) if self.strided else x
        return self.feed(self.mix(gathered.flatten(-2)) + self.skip(kept))


def _split_heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _attention_weights(scores: Tensor, valid: Tensor | None) -> Tensor:
    return masked(scores, None if valid is None else valid[:, None, None]).softmax(-1)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """With no padding, in heads that are runs of channels."""
    query, key, value = map(_split_heads, (query, key, value))
    return _join_heads(_attention_weights(query * query.shape[-1] ** -0.5 @ key.mT, None) @ value)


def rotary_angles(points: Tensor, width: int) -> Tensor:
    """The angles by which `Attention` turns queries and keys, for points in coarse voxels."""
    rates = 2.0 * 0.55 ** torch.arange(width // HEADS // 6, device=points.device, dtype=torch.float32)
    return (points[..., None] * rates).flatten(-2)[:, None]


def _rotate(x: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return x
    (a, b), cosine, sine = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cosine - b * sine, a * sine + b * cosine], -1)


class Attention(nn.Module):
    """From one cloud's points to another's, or to its own; with rotary positions if given angles."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (Linear(width, width) for _ in range(4))

    def scores(self, x: Tensor, other: Tensor, angles: tuple[Tensor | None, Tensor | None]) -> Tensor:
        query = _rotate(_split_heads(self.query(x)), angles[0])
        key = _rotate(_split_heads(self.key(other)), angles[1])
        return query @ key.mT * query.shape[-1] ** -0.5

    def forward(
        self,
        x: Tensor,
        other: Tensor,
        other_valid: Tensor | None,
        angles: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> Tensor:
        other = self.norm(other)
        weights = _attention_weights(self.scores(self.norm(x), other, angles), other_valid)
        return x + self.out(_join_heads(weights @ _split_heads(self.value(other))))


class GeometricAttention(nn.Module):
    """Within one cloud. Pair features (B x N x N x 16) steer the weights and join the values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.plain = Attention(width)
        self.pair_query = Linear(width, HEADS * EDGE_WIDTH)
        self.pair_out = nn.Linear(HEADS * EDGE_WIDTH, width, bias=False)

    def forward(self, x: Tensor, pairs: Tensor, valid: Tensor | None) -> Tensor:
        return self.attend(x, pairs, valid)[0]

    def attend(self, x: Tensor, pairs: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
        """Also gives the weights."""
        normed = self.plain.norm(x)
        steering = (self.pair_query(normed) / 2).unflatten(-1, (HEADS, EDGE_WIDTH)) @ pairs.mT
        scores = self.plain.scores(normed, normed, (None, None)) + steering.transpose(1, 2)
        weights = _attention_weights(scores, valid)
        content = _join_heads(weights @ _split_heads(self.plain.value(normed)))
        layout = (weights.transpose(1, 2) @ pairs).flatten(2)
        return x + self.plain.out(content) + self.pair_out(layout), weights


def interpolate(values: Tensor, squared_gaps: Tensor) -> Tensor:
    """Blends each finer point's three nearest `values` (B x M x C), given the gaps (B x N x M)."""
    gaps, nearest = squared_gaps.topk(3, largest=False)
    weights = F.normalize(1 / (gaps + 0.05), p=1, dim=-1)
    return (take(values, nearest) * weights[..., None]).sum(-2)
