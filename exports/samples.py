"""Generated inputs for each exported unit: one set to trace it on, and others to check it on."""

import numpy as np
import torch
from torch import Tensor, nn

from o3d_lepard.exports.graphs import units
from o3d_lepard.lightning_modules.examples import make_example
from o3d_lepard.lightning_modules.match_sets import collate_matches, scattered_matches
from o3d_lepard.lightning_modules.networks.estimation import apply_poses
from o3d_lepard.lightning_modules.networks.geometry import take
from o3d_lepard.lightning_modules.networks.lepard import Lepard
from o3d_lepard.lightning_modules.networks.published_lepard import PublishedLepard
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.pairs import ScanPair, endless_pairs
from o3d_lepard.model_file import ModelCard
from o3d_lepard.pyramid import Pyramid
from o3d_lepard.radius_pyramid import build_radius_pyramid
from o3d_lepard.surface import Surface, shared_voxels
from o3d_lepard.voxels import thin

# At a share of 1.
_MATCHES = 1400
_PUBLISHED_POINTS = 4000


@torch.no_grad()
def sample_inputs(
    network: nn.Module, card: ModelCard, scene: str, share: float
) -> dict[str, tuple[Tensor, ...]]:
    """By unit, for a pair of that scene at that share of the usual size."""
    rng = np.random.default_rng(0)
    pair = next(endless_pairs(rng, {scene: 1}))
    if isinstance(network, Lepard):
        example = make_example(rng, pair, card.architecture.budgets, share)
        source, target = (
            Pyramid(*(torch.from_numpy(field)[None] for field in cloud)) for cloud in example[:2]
        )
        return _lepard_inputs(network, card, source, target, torch.from_numpy(example.pose)[None])
    if isinstance(network, PublishedLepard):
        return _published_lepard_inputs(network, pair, share)
    found = scattered_matches(Dice(rng), pair)
    # Enough inliers that the pose is not a matter of chance.
    rows = np.r_[np.flatnonzero(found.inliers())[:100], rng.permutation(len(found.inliers()))]
    graph = collate_matches(
        rng, [found._replace(matches=found.matches.rows(rows[: int(share * _MATCHES)]))]
    ).graph
    return {"estimate": tuple(getattr(graph, name) for name in units(card)["estimate"].inputs)}


def _lepard_inputs(
    network: Lepard, card: ModelCard, source: Pyramid[Tensor], target: Pyramid[Tensor], pose: Tensor
) -> dict[str, tuple[Tensor, ...]]:
    clouds = [network.encoder(source), network.encoder(target)]
    to_match = tuple(field for cloud in clouds for field in (cloud.coarse_surfels, cloud.coarse_features))
    rows, columns, confidence, *contexts = units(card)["match"].run(network, *to_match)
    clouds = [cloud._replace(coarse_features=own) for cloud, own in zip(clouds, contexts, strict=True)]
    matched = take(source.coarse, rows), take(target.coarse, columns)
    bends = card.architecture.method == "deformable"
    return {
        "encode": tuple(source),
        "match": to_match,
        "rematch": (apply_poses(source.coarse, pose) if bends else pose, *clouds[0], *clouds[1]),
        "estimate": (*matched, confidence, source.coarse[:, 3:] if bends else torch.arange(0, 26, 2)),
    }


def _published_lepard_inputs(
    network: PublishedLepard, pair: ScanPair, share: float
) -> dict[str, tuple[Tensor, ...]]:
    cell, limits = network.settings.cell, network.settings.neighbour_limits
    (voxel,) = shared_voxels([Surface(scan) for scan in pair[:2]], [_PUBLISHED_POINTS], share)
    clouds = [thin(scan * cell / voxel, cell) for scan in pair[:2]]
    ends = torch.from_numpy(clouds[0][None, :: len(clouds[0]) // 40] / cell).float()
    return {
        "match": tuple(map(torch.from_numpy, build_radius_pyramid(clouds, cell, limits).named().values())),
        "estimate": (ends, ends + 1, torch.ones(ends.shape[:2]), torch.arange(0, 26, 2)),
    }
