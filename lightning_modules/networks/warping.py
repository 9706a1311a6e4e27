"""Outlier rejection and poses for a body that bends. Lengths are coarse voxels, and matches B x K x 3."""

from torch import Tensor

from o3d_lepard.lightning_modules.networks.estimation import fit_poses, squared_residuals
from o3d_lepard.lightning_modules.networks.geometry import squared_distances

_SURROUNDINGS = 2.0
_USUAL_CONFIDENCE = 0.2
_NEARBY = 4.5
_TOLERANCE, _STRETCH = 0.5, 0.15  # by which a distance may change: a length, and a share of itself
_PATCH = 2.0


def locally_consistent(source: Tensor, target: Tensor, confidence: Tensor) -> Tensor:
    """New weights, high for the matches that keep their distances to those that start nearby."""
    before, after = squared_distances(source, source), squared_distances(target, target)
    nearby, around = ((-(before / own**2).clamp(max=20) / 2).exp() for own in (_NEARBY, _SURROUNDINGS))
    # A limb's matches are all less sure than the trunk's, which would outvote them. Padding has none.
    usual = (around @ confidence[..., None]) / (around @ (confidence > 0).to(around)[..., None] + 1e-6)
    confidence = confidence * _USUAL_CONFIDENCE / (usual[..., 0] + 0.005)
    change = (before.sqrt() - after.sqrt()) / (_TOLERANCE + _STRETCH * before.sqrt())
    agreeing, weights = nearby * (1 - change * change).relu(), confidence
    for _ in range(3):
        # The constant distrusts a match with little company.
        share = (agreeing @ weights[..., None]) / (nearby @ weights[..., None] + 0.3)
        weights = confidence * share[..., 0] ** 3 + 1e-6 * confidence
    return weights


def local_poses(source: Tensor, target: Tensor, weights: Tensor, points: Tensor) -> Tensor:
    """B x N x 4 x 4: the paper's soft Procrustes for each point, on the matches that start near it."""
    votes = weights[:, None] / (1 + squared_distances(points, source) / _PATCH**2) ** 4
    misses = squared_residuals(source, target, fit_poses(source, target, votes))
    return fit_poses(source, target, votes / (1 + misses) ** 2)


def warp(source: Tensor, target: Tensor, confidence: Tensor, points: Tensor) -> Tensor:
    poses = local_poses(source, target, locally_consistent(source, target, confidence), points)
    return (poses[..., :3, :3] * points[..., None, :]).sum(-1) + poses[..., :3, 3]
