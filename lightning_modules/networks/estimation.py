"""Poses from weighted matches, without an SVD, so that it exports. Matches are B x K x 3."""

from typing import NamedTuple

import torch
from torch import Tensor

from o3d_lepard.lightning_modules.networks.geometry import leading_eigenvector, squared_distances

_TINY = 1e-30  # a floor, never a term: the exporter drops a term this small as zero


class Proposals(NamedTuple):
    poses: Tensor  # B x S x 4 x 4
    support: Tensor  # B x S: the weight of the matches that each pose explains


def fit_poses(source: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """The least-squares pose for each row of `weights` (B x S x K), by Horn's quaternion method.

    A row of zeros gives the identity. Double precision keeps the roll of long thin shapes.
    """
    source, target, weights = source.double(), target.double(), weights.double()
    products = (source[..., :, None] * target[..., None, :]).flatten(-2)
    means = (
        weights @ torch.cat([source, target, products], -1) / weights.sum(-1, keepdim=True).clamp(min=_TINY)
    )
    source_mean, target_mean, product_mean = means.permute(2, 0, 1).split([3, 3, 9])
    covariance = product_mean - (source_mean[:, None] * target_mean[None]).flatten(0, 1)
    rotation = _best_rotation(covariance / (covariance * covariance).sum(0).sqrt().clamp(min=_TINY))
    shift = target_mean - (rotation * source_mean[None]).sum(1)
    top = torch.cat([rotation, shift[:, None]], 1).permute(2, 3, 0, 1).float()
    bottom = top.new_tensor([0, 0, 0, 1]).expand(*top.shape[:2], 1, 4)
    return torch.cat([top, bottom], 2)


def _best_rotation(covariance: Tensor) -> Tensor:
    """3 x 3 x ..., from covariances (9 x ...) of unit norm."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = covariance.unbind()
    lift = 1.74  # over sqrt(3), so that no eigenvalue is negative
    horn = [
        [lift + xx + yy + zz, yz - zy, zx - xz, xy - yx],
        [yz - zy, lift + xx - yy - zz, xy + yx, zx + xz],
        [zx - xz, xy + yx, lift - xx + yy - zz, yz + zy],
        [xy - yx, zx + xz, yz + zy, lift - xx - yy + zz],
    ]
    w, x, y, z = leading_eigenvector(_matrix(horn), squarings=28).unbind()
    half = [
        [0.5 - y * y - z * z, x * y - z * w, x * z + y * w],
        [x * y + z * w, 0.5 - x * x - z * z, y * z - x * w],
        [x * z - y * w, y * z + x * w, 0.5 - x * x - y * y],
    ]
    return 2 * _matrix(half)


def _matrix(rows: list[list[Tensor]]) -> Tensor:
    return torch.stack([torch.stack(row) for row in rows])


def apply_poses(points: Tensor, poses: Tensor) -> Tensor:
    """B x N x 3 under B x 4 x 4."""
    return (points[..., None, :] * poses[:, None, :3, :3]).sum(-1) + poses[:, None, :3, 3]


def spatial_consistency(source: Tensor, target: Tensor, tolerance: float) -> Tensor:
    """B x K x K: 1 for two matches that keep their distance, and 0 from a change of `tolerance` on."""
    stretch = (
        squared_distances(source, source).sqrt() - squared_distances(target, target).sqrt()
    ) / tolerance
    return (1 - stretch * stretch).relu()


def squared_residuals(source: Tensor, target: Tensor, poses: Tensor) -> Tensor:
    """B x S x K, under poses B x S x 4 x 4."""
    homogeneous = torch.cat([source, torch.ones_like(source[..., :1])], -1).mT
    miss = (poses[:, :, :3].flatten(1, 2) @ homogeneous).unflatten(1, (-1, 3)) - target.mT[:, None]
    return (miss * miss).sum(2)


def propose_poses(source: Tensor, target: Tensor, weights: Tensor, seeds: Tensor) -> Proposals:
    """One pose per seed match, from the matches that keep their distances to it and to each other.

    Lengths are in units of the tolerance on those distances. `seeds` are indices of matches.
    """
    with torch.autocast(source.device.type, enabled=False):
        agreement = spatial_consistency(source, target, 1.0)
        weights = weights[:, None]
        votes = allowed = agreement.index_select(1, seeds) * weights
        for _ in range(3):
            backing = votes @ agreement
            votes = allowed * backing * backing
            votes = votes / votes.sum(-1, keepdim=True).clamp(min=_TINY)
        for _ in range(2):
            poses = fit_poses(source, target, votes)
            votes = weights * (1 - squared_residuals(source, target, poses) / 1.5**2).relu()
        return Proposals(poses, votes.sum(-1))
