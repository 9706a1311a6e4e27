"""The four exported units. Their input and output names are part of the model format."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from o3d_lepard.lightning_modules.networks.estimation import Proposals, propose_poses
from o3d_lepard.lightning_modules.networks.geometry import take
from o3d_lepard.lightning_modules.networks.lepard import Encoding, Lepard
from o3d_lepard.lightning_modules.networks.matching import Matches, best_matches
from o3d_lepard.pyramid import Pyramid

_SIDES = ("source", "target")
_ENCODED = tuple(name for name in Encoding._fields if name not in Pyramid._fields)


class Unit(NamedTuple):
    run: Callable[..., tuple[Tensor, ...]]  # takes the network, then the inputs
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def _encode(network: Lepard, *cloud: Tensor) -> tuple[Tensor, ...]:
    encoding = network.encoder(Pyramid(*cloud))
    return tuple(getattr(encoding, name) for name in _ENCODED)


def _match(network: Lepard, *inputs: Tensor) -> tuple[Tensor, ...]:
    similarity, features = network.match(list(inputs[0::2]), list(inputs[1::2]))
    return *best_matches(similarity), *features


def _rematch(network: Lepard, pose: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    half = len(Encoding._fields)
    return tuple(best_matches(network.rematch([Encoding(*inputs[:half]), Encoding(*inputs[half:])], pose)[1]))


def _estimate(network: Lepard, *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(propose_poses(*inputs))


def _for_both_sides(*names: str) -> tuple[str, ...]:
    return tuple(f"{side}_{name}" for side in _SIDES for name in names)


UNITS = {
    "encode": Unit(_encode, Pyramid._fields, _ENCODED),
    "match": Unit(
        _match,
        _for_both_sides("coarse_surfels", "coarse_features"),
        Matches._fields + _for_both_sides("context"),
    ),
    "rematch": Unit(_rematch, ("pose", *_for_both_sides(*Encoding._fields)), Matches._fields),
    "estimate": Unit(_estimate, ("source", "target", "weights", "seeds"), Proposals._fields),
}


class UnitModule(nn.Module):
    def __init__(self, network: Lepard, unit: Unit) -> None:
        super().__init__()
        self.network, self.unit = network, unit

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.unit.run(self.network, *inputs)


@torch.no_grad()
def unit_inputs(
    network: Lepard, source: Pyramid[Tensor], target: Pyramid[Tensor], pose: Tensor
) -> dict[str, tuple[Tensor, ...]]:
    """What each unit is given for one pair."""
    clouds = [network.encoder(source), network.encoder(target)]
    to_match = tuple(field for cloud in clouds for field in (cloud.coarse_surfels, cloud.coarse_features))
    rows, columns, confidence, *contexts = _match(network, *to_match)
    clouds = [
        cloud._replace(coarse_features=context) for cloud, context in zip(clouds, contexts, strict=True)
    ]
    return {
        "encode": tuple(source),
        "match": to_match,
        "rematch": (pose, *clouds[0], *clouds[1]),
        "estimate": (
            take(source.coarse, rows),
            take(target.coarse, columns),
            confidence,
            torch.arange(0, 26, 2),
        ),
    }
