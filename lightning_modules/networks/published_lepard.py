"""The paper's Lepard: KPFCN, attention, matching, soft Procrustes, repositioning, and all of it once more.

Only the backbone's norms and the size of the Procrustes fit see a whole batch, so its pairs need no padding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from o3d_lepard.lightning_modules.networks.estimation import apply_poses, fit_poses
from o3d_lepard.lightning_modules.networks.geometry import leading_eigenvector
from o3d_lepard.lightning_modules.networks.kpfcn import KPFCN
from o3d_lepard.lightning_modules.networks.layers import attend
from o3d_lepard.model_file import PublishedLepardArchitecture
from o3d_lepard.poses import random_rotation
from o3d_lepard.radius_pyramid import MATCHED_LEVEL, RadiusPyramid

_ORIGIN = -3.6, -2.4, 1.14  # of the position code; a rotary one cancels it
_TEMPERATURE = 0.1
_SINKHORN_STEPS = 3


class PositionCode(NamedTuple):
    """Angles by point, axis and rate. No angles mean no code."""

    angles: Tensor | None
    rotary: bool

    @classmethod
    def at(cls, points: Tensor, settings: PublishedLepardArchitecture) -> Self:
        rates = 1e4 ** -(torch.arange(settings.width // 6, device=points.device) * 6 / settings.width)
        places = (points.detach() - points.new_tensor(_ORIGIN)) / settings.position_unit
        return cls(places[..., None] * rates, settings.position_code == "rotary")

    def before(self, x: Tensor) -> Tensor:
        """What an attention layer does before its projections."""
        if self.angles is None or self.rotary:
            return x
        return x + torch.cat([self.angles.sin(), self.angles.cos()], -1).flatten(-2)

    def after(self, x: Tensor) -> Tensor:
        if self.angles is None or not self.rotary:
            return x
        (a, b), angles = x.unflatten(-1, (-1, 2)).unbind(-1), self.angles.flatten(-2)
        cosine, sine = angles.cos(), angles.sin()
        return torch.stack([a * cosine - b * sine, b * cosine + a * sine], -1).flatten(-2)

    def apply(self, x: Tensor) -> Tensor:
        return self.after(self.before(x))


NO_CODE = PositionCode(None, False)


class Stage(NamedTuple):
    confidence: Tensor  # N x M
    pose: Tensor  # 4 x 4
    condition: Tensor


class Matching(NamedTuple):
    """One pair's."""

    source: Tensor  # the matched level's points
    target: Tensor
    stages: list[Stage]  # the last one counts


class AttentionLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.expand = nn.Linear(2 * width, 2 * width, bias=False)
        self.reduce = nn.Linear(2 * width, width, bias=False)
        self.message_norm, self.change_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, code: PositionCode, other: Tensor, other_code: PositionCode) -> Tensor:
        query, key = (
            code.after(self.query(code.before(x))),
            other_code.after(self.key(other_code.before(other))),
        )
        message = self.message_norm(self.merge(attend(query, key, self.value(other))))
        return x + self.change_norm(self.reduce(self.expand(torch.cat([x, message], -1)).relu()))


class SelfThenCross(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.within, self.across = AttentionLayer(width), AttentionLayer(width)

    def forward(self, features: Sequence[Tensor], codes: Sequence[PositionCode]) -> list[Tensor]:
        source, target = (self.within(x, code, x, code) for x, code in zip(features, codes, strict=True))
        source = self.across(source, codes[0], target, codes[1])
        return [source, self.across(target, codes[1], source, codes[0])]


class Matcher(nn.Module):
    def __init__(self, width: int, sinkhorn: bool) -> None:
        super().__init__()
        self.project = nn.Linear(width, width, bias=False)
        self.bin_score = nn.Parameter(torch.ones(())) if sinkhorn else None

    def forward(self, features: Sequence[Tensor], codes: Sequence[PositionCode]) -> Tensor:
        source, target = (code.apply(self.project(x))[0] for x, code in zip(features, codes, strict=True))
        scores = (source @ target.T).float() / source.shape[1]
        if self.bin_score is not None:
            return sinkhorn(scores, self.bin_score)
        return (scores / _TEMPERATURE).softmax(0) * (scores / _TEMPERATURE).softmax(1)


def sinkhorn(scores: Tensor, bin_score: Tensor) -> Tensor:
    """Optimal transport, with one more row and column for the points that have no partner."""
    scores = torch.cat([scores, bin_score.expand(scores.shape[0], 1)], 1)
    scores = torch.cat([scores, bin_score.expand(1, scores.shape[1])])
    rows, columns = torch.ones_like(scores[:-1, 0]), torch.ones_like(scores[0, :-1])
    row_sums = torch.cat([rows, columns.sum()[None]]).log()[:, None]
    column_sums = torch.cat([columns, rows.sum()[None]]).log()
    by_column = torch.zeros_like(column_sums)
    for _ in range(_SINKHORN_STEPS):
        by_row = row_sums - (scores + by_column).logsumexp(1, keepdim=True)
        by_column = column_sums - (scores + by_row).logsumexp(0)
    return (scores + by_row + by_column).exp()[:-1, :-1]


def soft_procrustes(confidence: Tensor, source: Tensor, target: Tensor, count: int) -> Stage:
    """The pose from the `count` largest confidences, and how badly they condition it."""
    weights, places = confidence.flatten().topk(count)
    rows = torch.div(places, confidence.shape[1], rounding_mode="trunc")
    ends = source[rows], target[places - rows * confidence.shape[1]]
    pose = fit_poses(ends[0][None], ends[1][None], weights[None, None])[0, 0]
    shares = weights / (weights.sum() + 1e-4)
    # Those shares sum to a little under 1, which shows in the shift.
    shrink = 1 + (shares.sum() - 1) * pose.new_tensor([[0, 0, 0, 1]] * 3 + [[0, 0, 0, 0]])
    own, other = (points.double() - shares.double()[None] @ points.double() for points in ends)
    return Stage(confidence, pose * shrink, _condition(((other.T * shares) @ own).detach()))


def _condition(matrix: Tensor) -> Tensor:
    """The largest singular value over the least, without an SVD, which does not export."""
    cofactors = torch.linalg.cross(matrix.roll(-1, 0), matrix.roll(-2, 0))
    first, two = (
        torch.linalg.vector_norm(own @ leading_eigenvector(own.T @ own, squarings=16)[:, None])
        for own in (matrix, cofactors)
    )
    return first * two / (matrix[0] * cofactors[0]).sum().abs()


class PublishedLepard(nn.Module):
    def __init__(self, settings: PublishedLepardArchitecture) -> None:
        super().__init__()
        self.settings, width, sinkhorn = settings, settings.width, settings.matching == "sinkhorn"
        self.backbone = KPFCN(settings.base_width, width, settings.cell)
        self.first_layers, self.last_layers = SelfThenCross(width), SelfThenCross(width)
        has_first = settings.repositioning in ("procrustes", "none") and not settings.entangled
        self.first_matcher = Matcher(width, sinkhorn) if has_first else None
        self.last_matcher = Matcher(width, sinkhorn)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2 and name.startswith(("first", "last_layers")):
                nn.init.xavier_uniform_(parameter)

    def forward(self, pyramid: RadiusPyramid[Tensor], truths: Tensor | None = None) -> list[Matching]:
        """For clouds in the order source, target, source, ... Only the oracle looks at `truths`."""
        features, points, rows = self.backbone(pyramid), pyramid.points[MATCHED_LEVEL], pyramid.matched_rows
        pairs = list(zip(rows[::2], rows[1::2], strict=True))
        sizes: list[Any] = [torch.sym_max(source.shape[0], target.shape[0]) for source, target in pairs]
        return [
            self._match(
                [features[own][None] for own in pair],
                [points[own] for own in pair],
                size if len(pairs) == 1 else min(size, sum(sizes) // len(pairs)),
                None if truths is None else truths[index],
            )
            for index, (pair, size) in enumerate(zip(pairs, sizes, strict=True))
        ]

    def _match(
        self, features: list[Tensor], points: list[Tensor], count: int, truth: Tensor | None
    ) -> Matching:
        (source, target), stages = points, []
        codes = [PositionCode.at(own[None], self.settings) for own in points]
        if self.settings.entangled:
            features, codes = [code.apply(x) for x, code in zip(features, codes, strict=True)], [NO_CODE] * 2
        features = self.first_layers(features, codes)
        if self.first_matcher is not None:
            stages.append(soft_procrustes(self.first_matcher(features, codes), source, target, count))
        if not self.settings.entangled:
            codes[0] = PositionCode.at(self._repositioned(source[None], stages, truth), self.settings)
        confidence = self.last_matcher(self.last_layers(features, codes), codes)
        return Matching(source, target, [*stages, soft_procrustes(confidence, source, target, count)])

    def _repositioned(self, source: Tensor, stages: list[Stage], truth: Tensor | None) -> Tensor:
        match self.settings.repositioning:
            case "procrustes":
                moved = apply_poses(source, stages[0].pose[None])
                return torch.where(stages[0].condition < self.settings.condition_limit, moved, source)
            case "oracle" if truth is not None:
                return apply_poses(source, truth[None])
            case "random":
                rng = np.random.default_rng(
                    int(torch.randint(1 << 62, ()))
                )  # so that torch's seed governs it
                turn, centre = source.new_tensor(random_rotation(rng)), source.mean(1)
                return (source - centre) @ turn + centre
        return source
