"""What the matcher and the outlier rejection are trained to do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from o3d_lepard.lightning_modules.networks.matching import Similarity
from o3d_lepard.lightning_modules.shapes.regions import NO_REGION

PARTNER_GAP = 0.7  # a point has a partner if the squared gap to one, in voxels, is less
_SOFTNESS = 0.2


def match_loss(similarity: Similarity, squared_gaps: Tensor, valid: tuple[Tensor, Tensor]) -> Tensor:
    """Cross-entropy towards the true neighbours, along rows and along columns, and for having a partner.

    `squared_gaps` (B x N x M) are between the points at the true pose, in voxels of their level, and
    large for padding.
    """
    closeness = -squared_gaps.clamp(max=16) / _SOFTNESS  # smaller weights would be slow subnormals
    losses = []
    for logits, real, axis in (
        (similarity.source_logits, valid[0], 2),
        (similarity.target_logits, valid[1], 1),
    ):
        has_partner = (squared_gaps.amin(axis) < PARTNER_GAP).float()
        miss = -(closeness.softmax(axis) * similarity.scores.log_softmax(axis)).sum(axis)
        # The constant keeps a pair with a handful of partners from counting like a whole one.
        placing = (miss * has_partner).sum(1) / (has_partner.sum(1) + 8)
        noticing = F.binary_cross_entropy_with_logits(logits, has_partner, reduction="none")
        noticing = (noticing * real).sum(1) / real.sum(1)
        losses.append(placing + noticing)
    return torch.stack(losses).mean()


def region_loss(logits: Tensor, regions: Tensor) -> Tensor:
    """Cross-entropy of B x N x 3R logits for the points' regions (B x N x 3). Unknown ones count as zero."""
    logits = logits.float().reshape(regions.numel(), -1)
    return F.cross_entropy(logits, regions.flatten(), ignore_index=NO_REGION, reduction="none").mean()


def inlier_loss(logits: Tensor, labels: Tensor, balanced: bool = False) -> Tensor:
    """Cross-entropy of the matches' logits (B x N). `balanced` gives the inliers the outliers' weight."""
    boost = (1 - labels).sum().clamp(min=1) / labels.sum().clamp(min=1) if balanced else None
    return F.binary_cross_entropy_with_logits(logits, labels, pos_weight=boost)


def spectral_loss(similarity: Tensor, labels: Tensor, balanced: bool = False) -> Tensor:
    """Asks that two matches be similar (B x N x N) just if both are inliers."""
    both = labels[:, :, None] * labels[:, None] * (1 - torch.eye(labels.shape[1], device=labels.device))
    errors = (similarity - both) ** 2
    if not balanced:
        return errors.mean()
    means = [(errors * part).sum((1, 2)) / part.sum((1, 2)).clamp(min=1) for part in (both, 1 - both)]
    return torch.stack(means).mean()
