"""The exported units. Their input and output names are part of the model format."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from o3d_lepard.lightning_modules.networks.estimation import Proposals, apply_poses, propose_poses
from o3d_lepard.lightning_modules.networks.lepard import Encoding, Lepard
from o3d_lepard.lightning_modules.networks.matching import Matches, best_matches
from o3d_lepard.lightning_modules.networks.narrow_pointdsc import NarrowPointDSC
from o3d_lepard.lightning_modules.networks.pointdsc import PointDSC
from o3d_lepard.lightning_modules.networks.published_lepard import PublishedLepard
from o3d_lepard.lightning_modules.networks.spectral import Estimate, estimate_narrow, estimate_published
from o3d_lepard.lightning_modules.networks.warping import local_poses, locally_consistent
from o3d_lepard.match_graph import MatchGraph
from o3d_lepard.model_file import (
    DeformableArchitecture,
    LepardArchitecture,
    ModelCard,
    PointDSCArchitecture,
    PublishedLepardArchitecture,
    PublishedPointDSCArchitecture,
)
from o3d_lepard.pyramid import Pyramid
from o3d_lepard.radius_pyramid import RadiusPyramid

_REFINEMENTS = 5  # a graph cannot stop early, and the paper's twenty would take minutes to trace
_SIDES = ("source", "target")
_ENCODED = tuple(name for name in Encoding._fields if name not in Pyramid._fields)


class Unit(NamedTuple):
    run: Callable[..., tuple[Tensor, ...]]  # takes the network, then the inputs
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    ranked: tuple[str, ...] = ()  # outputs of poses, the best first, from a source and a target


def _encode(network: Lepard, *cloud: Tensor) -> tuple[Tensor, ...]:
    encoding = network.encoder(Pyramid(*cloud))
    return tuple(getattr(encoding, name) for name in _ENCODED)


def _match(network: Lepard, *inputs: Tensor) -> tuple[Tensor, ...]:
    similarity, features = network.match(list(inputs[0::2]), list(inputs[1::2]))
    return *best_matches(similarity), *features


def _rematch(network: Lepard, placed: Tensor, *inputs: Tensor, per_point: int = 2) -> tuple[Tensor, ...]:
    half = len(Encoding._fields)
    middle = network.rematch([Encoding(*inputs[:half]), Encoding(*inputs[half:])], placed)[1]
    return tuple(best_matches(middle, per_point))


def _rematch_at_pose(network: Lepard, pose: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return _rematch(network, apply_poses(inputs[0][..., :3], pose), *inputs)


def _estimate(network: Lepard, *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(propose_poses(*inputs))


def _estimate_warp(
    network: Lepard, source: Tensor, target: Tensor, confidence: Tensor, points: Tensor
) -> tuple[Tensor, ...]:
    weights = locally_consistent(source, target, confidence)
    return weights, local_poses(source, target, weights, points)


def _narrow_pointdsc(network: NarrowPointDSC, *graph: Tensor) -> tuple[Tensor, ...]:
    return tuple(estimate_narrow(network, MatchGraph(*graph)))


def _published_pointdsc(
    settings: PublishedPointDSCArchitecture, network: PointDSC, source: Tensor, target: Tensor
) -> tuple[Tensor, ...]:
    """Like the narrow one it takes lengths in inlier distances, though its network has a unit of its own."""
    unit = settings.inlier_distance
    poses, probabilities = estimate_published(network, source * unit, target * unit, settings, _REFINEMENTS)[
        0
    ]
    return poses * torch.tensor([[1, 1, 1, 1 / unit]] * 3 + [[1, 1, 1, 1]]), probabilities


def _published_lepard(network: PublishedLepard, *inputs: Tensor) -> tuple[Tensor, ...]:
    pyramid = RadiusPyramid(inputs[:4], inputs[4:8], inputs[8:11], inputs[13], inputs[11:13])
    return (network(pyramid)[0].stages[-1].confidence,)


def _for_both_sides(*names: str) -> tuple[str, ...]:
    return tuple(f"{side}_{name}" for side in _SIDES for name in names)


_LEPARD_UNITS = {
    "encode": Unit(_encode, Pyramid._fields, _ENCODED),
    "match": Unit(
        _match,
        _for_both_sides("coarse_surfels", "coarse_features"),
        Matches._fields + _for_both_sides("context"),
    ),
    "rematch": Unit(_rematch_at_pose, ("pose", *_for_both_sides(*Encoding._fields)), Matches._fields),
    "estimate": Unit(_estimate, ("source", "target", "weights", "seeds"), Proposals._fields),
}
_DEFORMABLE_UNITS = _LEPARD_UNITS | {
    "rematch": Unit(
        partial(_rematch, per_point=1), ("placed", *_for_both_sides(*Encoding._fields)), Matches._fields
    ),
    "estimate": Unit(_estimate_warp, ("source", "target", "confidence", "points"), ("weights", "poses")),
}


def units(card: ModelCard) -> dict[str, Unit]:
    match card.architecture:
        case DeformableArchitecture():
            return _DEFORMABLE_UNITS
        case LepardArchitecture():
            return _LEPARD_UNITS
        case PublishedLepardArchitecture():
            names = tuple(RadiusPyramid[int](range(4), range(4), range(3), 0, range(2)).named())
            return {
                "match": Unit(_published_lepard, names, ("confidence",)),
                "estimate": _LEPARD_UNITS["estimate"],
            }
        case PointDSCArchitecture():
            return {"estimate": Unit(_narrow_pointdsc, MatchGraph._fields, Estimate._fields, ("poses",))}
    return {
        "estimate": Unit(
            partial(_published_pointdsc, card.architecture), _SIDES, Estimate._fields, ("poses",)
        )
    }


class UnitModule(nn.Module):
    def __init__(self, network: nn.Module, unit: Unit) -> None:
        super().__init__()
        self.network, self.unit = network, unit

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.unit.run(self.network, *inputs)
