"""The published Lepard's losses: a focal one on its matches, and an L1 one on its pose."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from o3d_lepard.lightning_modules.networks.published_lepard import Matching
from o3d_lepard.radius_pyramid import select_matches

_LEAST_CONFIDENCE = 0.2
_LEAST_RECALL = 0.01


class Truth(NamedTuple):
    """For one pair, at the matched level."""

    places: Tensor  # N x 3: where each source point belongs
    matches: Tensor  # K x 2


class StageLoss(NamedTuple):
    focal: Tensor
    warp: Tensor  # 0 while the matches are too poor for their pose to mean anything
    recall: float


def true_matches(places: np.ndarray, target: np.ndarray, radius: float) -> np.ndarray:
    """Mutual nearest neighbours within `radius`."""
    gaps, nearest = KDTree(target).query(places)
    (rows,) = np.nonzero(
        (gaps < radius) & (KDTree(places).query(target)[1][nearest] == np.arange(len(places)))
    )
    return np.c_[rows, nearest[rows]]


def stage_losses(found: Sequence[Matching], truths: Sequence[Truth], sinkhorn: bool) -> list[StageLoss]:
    """Means are over the whole batch."""
    return [_stage_loss(stage, found, truths, sinkhorn) for stage in range(len(found[0].stages))]


def _stage_loss(stage: int, found: Sequence[Matching], truths: Sequence[Truth], sinkhorn: bool) -> StageLoss:
    hits, misses, gaps, recalled = [], [], [], 0
    for matching, (places, matches) in zip(found, truths, strict=True):
        (confidence, pose, _), (rows, columns) = matching.stages[stage], matches.T
        is_true = torch.zeros_like(confidence, dtype=torch.bool).index_put((rows, columns), rows >= 0)
        chosen = select_matches(confidence.detach().cpu().numpy(), _LEAST_CONFIDENCE, mutual=True)
        recalled += int(is_true.cpu().numpy()[tuple(chosen.T)].sum())
        confidence = confidence.clamp(1e-6, 1 - 1e-6)
        hits.append(confidence[rows, columns])
        misses += [1 - confidence[~is_true]] if sinkhorn else []
        gaps.append((matching.source[rows] @ pose[:3, :3].T + pose[:3, 3] - places[rows]).abs().sum(1))
    focal = _focal(torch.cat(hits)) + (_focal(torch.cat(misses)) if sinkhorn else 0)
    recall = recalled / max(1, sum(map(len, hits)))
    return StageLoss(focal, torch.cat(gaps).mean() if recall > _LEAST_RECALL else focal.new_zeros(()), recall)


def _focal(confidence: Tensor) -> Tensor:
    return (-0.25 * (1 - confidence) ** 2 * confidence.log()).sum() / max(1, len(confidence))
