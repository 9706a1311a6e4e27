"""From two clouds' features to matches, by dual softmax."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from o3d_lepard.lightning_modules.networks.geometry import take
from o3d_lepard.lightning_modules.networks.layers import Linear, masked

type Masks = tuple[Tensor, Tensor] | tuple[None, None]


class Similarity(NamedTuple):
    scores: Tensor  # B x N x M
    source_logits: Tensor  # B x N: whether the point has a partner at all
    target_logits: Tensor  # B x M


class Matches(NamedTuple):
    """B x K each, the most confident first."""

    source_index: Tensor
    target_index: Tensor
    confidence: Tensor


class MatchHead(nn.Module):
    def __init__(self, given: int, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(given)
        self.describe = Linear(given, width)
        self.has_partner = Linear(given, 1)

    def forward(self, source: Tensor, target: Tensor, valid: Masks) -> Similarity:
        source, target = self.norm(source), self.norm(target)
        scores = self.describe(source) @ self.describe(target).mT * self.describe.out_features**-0.5
        both = None if valid[0] is None else valid[0][:, :, None] & valid[1][:, None]
        return Similarity(
            masked(scores.float(), both),
            masked(self.has_partner(source)[..., 0].float(), valid[0]),
            masked(self.has_partner(target)[..., 0].float(), valid[1]),
        )


def best_matches(similarity: Similarity, per_point: int = 2) -> Matches:
    """Each source point's best matches."""
    scores, source_logits, target_logits = similarity
    by_row = scores.log_softmax(2) + F.logsigmoid(source_logits)[:, :, None]
    by_column = scores.log_softmax(1) + F.logsigmoid(target_logits)[:, None]
    log_product, columns = (by_row + by_column).topk(per_point)
    log_product, order = log_product.flatten(1).sort(descending=True)
    rows = torch.arange(scores.shape[1], device=scores.device)[None, :, None].expand_as(columns)
    return Matches(
        rows.flatten(1).gather(1, order), columns.flatten(1).gather(1, order), (log_product / 2).exp()
    )


def matched_points(
    similarity: Similarity, source: Tensor, target: Tensor, count: int | None, per_point: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """The best matches' two ends, and their confidence."""
    rows, columns, confidence = (field[:, :count] for field in best_matches(similarity, per_point))
    return take(source, rows), take(target, columns), confidence
