"""From PointDSC's features to a pose: seeds, neural spectral matching, selection and refinement."""

from typing import NamedTuple

import torch
from torch import Tensor

from o3d_lepard.lightning_modules.networks.estimation import (
    fit_poses,
    spatial_consistency,
    squared_residuals,
)
from o3d_lepard.lightning_modules.networks.geometry import squared_distances, take
from o3d_lepard.lightning_modules.networks.pointdsc import PointDSC

_MATCHES_PER_SEED = 10
_SUBSET = 40
_POWER_STEPS = 10
_REFINEMENTS = 20


class Distances(NamedTuple):
    inlier: float  # also the radius within which one seed suppresses another
    consistency: float
    refinement: float


class Estimate(NamedTuple):
    pose: Tensor  # B x 4 x 4
    inliers: Tensor  # B x N, under the pose before its refinement
    logits: Tensor


def estimate_pose(network: PointDSC, source: Tensor, target: Tensor, distances: Distances) -> Estimate:
    features, logits = network(source, target, spatial_consistency(source, target, distances.consistency))
    seeds = pick_seeds(source, logits, distances.inlier)
    poses = seed_poses(network, source, target, features, seeds, distances.consistency)
    inliers = squared_residuals(source, target, poses) < distances.inlier**2
    best = inliers.float().sum(-1).argmax(1)
    rows = torch.arange(len(best), device=best.device)
    pose = refine_on_matches(source, target, poses[rows, best], distances.refinement)
    return Estimate(pose, inliers[rows, best], logits)


def pick_seeds(source: Tensor, logits: Tensor, radius: float) -> Tensor:
    """The most confident tenth. A match with a more confident one nearby counts as a logit of zero."""
    beaten = (logits[:, None] > logits[:, :, None]) & (squared_distances(source, source) < radius**2)
    return (logits * ~beaten.any(-1)).topk(max(1, logits.shape[1] // _MATCHES_PER_SEED)).indices


def seed_poses(
    network: PointDSC, source: Tensor, target: Tensor, features: Tensor, seeds: Tensor, tolerance: float
) -> Tensor:
    """B x S x 4 x 4: each from the matches most like its seed, weighted by how well they agree."""
    nearest = (take(features, seeds) @ features.mT).topk(min(_SUBSET + 1, features.shape[1])).indices
    source, target, features = (take(x, nearest[..., 1:]).flatten(0, 1) for x in (source, target, features))
    compatibility = network.similarity(features) * spatial_consistency(source, target, tolerance)
    weights = torch.ones_like(compatibility[:, :1])
    for _ in range(_POWER_STEPS):
        weights = weights @ compatibility
        weights = weights / (weights.norm(dim=-1, keepdim=True) + 1e-6)
    return fit_poses(source, target, weights)[:, 0].unflatten(0, seeds.shape)


def refine_on_matches(source: Tensor, target: Tensor, pose: Tensor, distance: float) -> Tensor:
    """Refits to the inliers until their number stays the same. No branch, so that it exports."""
    pose = pose[:, None]
    previous = torch.zeros_like(pose[..., :1, :1])
    for _ in range(_REFINEMENTS):
        misses = squared_residuals(source, target, pose) / distance**2
        inliers = (misses < 1).float()
        count = inliers.sum(-1)[..., None, None]
        # A pose that is kept gives the same count again, so it is kept from then on.
        pose = torch.where(count == previous, pose, fit_poses(source, target, inliers / (1 + misses)))
        previous = count
    return pose[:, 0]
