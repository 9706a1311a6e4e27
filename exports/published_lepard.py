"""Loads the weights of Lepard's authors, which users obtain themselves, into our network."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from o3d_lepard.errors import ModelError
from o3d_lepard.lightning_modules.networks.kpfcn import KERNEL_RADIUS
from o3d_lepard.lightning_modules.networks.published_lepard import PublishedLepard
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.model_file import PublishedLepardArchitecture, make_architecture
from o3d_lepard.radius_pyramid import RADIUS

_RECIPES = "published-lepard", "published-lepard-4dmatch"
_NAMES = {  # each is applied in turn
    r"^backbone\.blocks": "backbone.encoder_blocks",
    r"\.conv\.": ".KPConv.",
    r"\.enter\.": ".unary1.mlp.",
    r"\.leave\.": ".unary2.mlp.",
    r"\.skip\.": ".unary_shortcut.mlp.",
    r"^backbone\.decode": "backbone.decoder_blocks.1.mlp",
    r"^backbone\.out": "backbone.coarse_out",
    r"^first_layers\.within": "coarse_transformer.layers.0",
    r"^first_layers\.across": "coarse_transformer.layers.1",
    r"^first_matcher": "coarse_transformer.layers.2.0",
    r"^last_layers\.within": "coarse_transformer.layers.3",
    r"^last_layers\.across": "coarse_transformer.layers.4",
    r"^last_matcher": "coarse_matching",
    r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.": r".\1\2\3_proj.",
    r"\.expand\.": ".mlp.0.",
    r"\.reduce\.": ".mlp.2.",
    r"\.message_norm\.": ".norm1.",
    r"\.change_norm\.": ".norm2.",
    r"\.project\.": ".src_proj.",
}
# The authors' network does not use these either.
_IDLE = re.compile(r".*tgt_proj.*|backbone\.(coarse_in|fine_out|decoder_blocks\.[35])\..*")


def published_lepard_key(name: str) -> str:
    """The authors' key for one of our parameters or buffers."""
    for ours, theirs in _NAMES.items():
        name = re.sub(ours, theirs, name)
    return name


def load_published_lepard(
    state: Mapping[str, Tensor], **changes: Any
) -> tuple[PublishedLepard, PublishedLepardArchitecture, list[str]]:
    """The network, its settings, and the keys that are strangers to it."""
    try:
        settings = make_architecture("published-lepard", _settings(state) | changes)
        network = PublishedLepard(settings)
        keys = {name: published_lepard_key(name) for name in network.state_dict()}
        weights = {name: state[key] for name, key in keys.items()}
        network.load_state_dict(weights | {"backbone.out.weight": weights["backbone.out.weight"].flatten(1)})
    except KeyError as error:
        raise ModelError(f"it is not a Lepard checkpoint: it lacks {error}") from error
    except (RuntimeError, ValueError, IndexError) as error:
        raise ModelError(f"it is not a Lepard checkpoint: {error}") from error
    return network.eval(), settings, sorted(k for k in state.keys() - keys.values() if not _IDLE.fullmatch(k))


def _settings(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """A checkpoint holds none, but its kernel points are scaled by the cell, which tells the data set."""
    outer = state["backbone.encoder_blocks.0.KPConv.kernel_points"][1:]
    cell = float(outer.norm(dim=1).mean()) / (KERNEL_RADIUS * RADIUS)
    known = [Recipe.load(name).architecture for name in _RECIPES]
    if not (fitting := [own for own in known if abs(cell / own["cell"] - 1) < 0.05]):
        raise ModelError(f"its cell of about {cell:.3g} is neither 3DMatch's nor 4DMatch's")
    return fitting[0] | {
        "base_width": 2 * state["backbone.encoder_blocks.0.KPConv.weights"].shape[-1],
        "width": len(state["backbone.coarse_out.weight"]),
        "matching": "sinkhorn" if "coarse_matching.bin_score" in state else "dual_softmax",
    }
