"""From PointDSC's features to poses: seeds, neural spectral matching, selection and refinement."""

from typing import NamedTuple

import torch
from torch import Tensor

from o3d_lepard.lightning_modules.networks.estimation import (
    fit_poses,
    spatial_consistency,
    squared_residuals,
)
from o3d_lepard.lightning_modules.networks.geometry import squared_distances, take
from o3d_lepard.lightning_modules.networks.narrow_pointdsc import NarrowPointDSC
from o3d_lepard.lightning_modules.networks.pointdsc import PointDSC
from o3d_lepard.match_graph import MatchGraph
from o3d_lepard.model_file import PublishedPointDSCArchitecture

_MATCHES_PER_SEED = 10
_SUBSET = 40
_POWER_STEPS = 10
_REFINEMENTS = 20

_NARROW_SEEDS = 96
_NARROW_SUBSET = 24
_NARROW_SEED_RADIUS = 2.0
_NARROW_SIMILARITY = 0.2  # at least, so that consistent matches give a pose even if the network doubts them


class Estimate(NamedTuple):
    poses: Tensor  # B x S x 4 x 4, the best first
    probabilities: Tensor  # B x N: the network's, that each match is an inlier


def estimate_published(
    network: PointDSC,
    source: Tensor,
    target: Tensor,
    settings: PublishedPointDSCArchitecture,
    rounds: int = _REFINEMENTS,
) -> tuple[Estimate, Tensor]:
    """The paper's one pose, and which matches it explained before its refinement."""
    tolerance = settings.consistency_distance
    features, logits = network(source, target, spatial_consistency(source, target, tolerance))
    seeds = pick_seeds(source, logits, settings.inlier_distance)
    poses = seed_poses(network, source, target, features, similar_matches(features, seeds), tolerance)
    inliers = squared_residuals(source, target, poses) < settings.inlier_distance**2
    best = inliers.float().sum(-1).argmax(1, keepdim=True)
    pose = refine_on_matches(source, target, _rows(poses, best), settings.refinement_distance, rounds)
    return Estimate(pose, logits.sigmoid()), take(inliers.float(), best)[:, 0] > 0


def estimate_narrow(network: NarrowPointDSC, graph: MatchGraph[Tensor]) -> Estimate:
    found = network(graph)
    with torch.autocast(graph.source.device.type, enabled=False):
        source, target, chances = (
            take(graph.source, found.rows),
            take(graph.target, found.rows),
            found.logits.sigmoid(),
        )
        count = torch.sym_min(chances.shape[1], _NARROW_SEEDS)
        seeds = pick_seeds(source, chances, _NARROW_SEED_RADIUS, count)
        # These features know no places, so they alone cannot tell two groups of consistent matches apart.
        closeness = take(found.second_order, seeds) * (1.5 + take(found.features, seeds) @ found.features.mT)
        subsets = closeness.topk(_NARROW_SUBSET).indices
        poses = seed_poses(network, source, target, found.features, subsets, 1.0, _NARROW_SIMILARITY)
        poses = refine_on_matches(source, target, poses, 1.0, 2)
        probabilities = torch.zeros_like(found.local_logits).scatter(1, found.rows, chances)
        support = (1 - squared_residuals(source, target, poses)).relu().sum(-1)
        return Estimate(_rows(poses, support.sort(descending=True).indices), probabilities)


def pick_seeds(source: Tensor, scores: Tensor, radius: float, count: int | None = None) -> Tensor:
    """The best, by default a tenth. A match with a better one nearby counts as a score of zero."""
    beaten = (scores[:, None] > scores[:, :, None]) & (squared_distances(source, source) < radius**2)
    return (scores * ~beaten.any(-1)).topk(count or scores.shape[1] // _MATCHES_PER_SEED).indices


def similar_matches(features: Tensor, seeds: Tensor) -> Tensor:
    """B x S x 40, without the seed itself."""
    return (take(features, seeds) @ features.mT).topk(_SUBSET + 1).indices[..., 1:]


def seed_poses(
    network: PointDSC | NarrowPointDSC,
    source: Tensor,
    target: Tensor,
    features: Tensor,
    subsets: Tensor,
    tolerance: float,
    least_similarity: float = 0.0,
) -> Tensor:
    """B x S x 4 x 4: each from one subset of the matches, weighted by how well they agree."""
    source, target, features = (take(x, subsets).flatten(0, 1) for x in (source, target, features))
    similarity = network.similarity(features).clamp(min=least_similarity)
    compatibility = similarity * spatial_consistency(source, target, tolerance)
    weights = torch.ones_like(compatibility[:, :1])
    for _ in range(_POWER_STEPS):
        weights = weights @ compatibility
        weights = weights / (weights.norm(dim=-1, keepdim=True) + 1e-6)
    return fit_poses(source, target, weights)[:, 0].unflatten(0, subsets.shape[:2])


def refine_on_matches(source: Tensor, target: Tensor, poses: Tensor, distance: float, rounds: int) -> Tensor:
    """Refits each pose to its inliers until their number stays the same. No branch, so that it exports."""
    previous = torch.zeros_like(poses[..., :1, :1])
    for _ in range(rounds):
        misses = squared_residuals(source, target, poses) / distance**2
        inliers = (misses < 1).float()
        count = inliers.sum(-1)[..., None, None]
        # A pose that is kept gives the same count again, so it is kept from then on.
        poses = torch.where(count == previous, poses, fit_poses(source, target, inliers / (1 + misses)))
        previous = count
    return poses


def _rows(poses: Tensor, index: Tensor) -> Tensor:
    return take(poses.flatten(2), index).unflatten(2, (4, 4))
