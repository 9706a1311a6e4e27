"""Turns a checkpoint of either method's authors into a model. Never runs code from the file."""

from pathlib import Path

from torch import Tensor, nn

from o3d_lepard.errors import ModelError
from o3d_lepard.exports.onnx_export import export_model
from o3d_lepard.exports.published_lepard import load_published_lepard
from o3d_lepard.exports.published_pointdsc import import_pointdsc
from o3d_lepard.lightning_modules.recipe_module import published_card, read_tensors
from o3d_lepard.model_file import AnyArchitecture


def import_checkpoint(
    checkpoint: Path, output: Path, inlier_distance: float | None = None, **lepard_settings: object
) -> list[str]:
    """Returns the keys that it has no use for. The other arguments say what a checkpoint does not."""
    state = read_tensors(checkpoint)
    state = state.get("state_dict", state) if isinstance(state, dict) else state
    network: nn.Module
    settings: AnyArchitecture
    try:
        if not (isinstance(state, dict) and all(isinstance(value, Tensor) for value in state.values())):
            raise ModelError("it is neither Lepard's nor PointDSC's: it holds more than named tensors")
        if not all(value.isfinite().all() for value in state.values()):
            raise ModelError("some of its weights are not finite")
        if any(str(key).startswith("backbone.") for key in state):
            network, settings, unused = load_published_lepard(state, **lepard_settings)
        else:
            network, settings, unused = import_pointdsc(state, checkpoint, inlier_distance)
    except ModelError as error:
        raise ModelError(f"cannot import {checkpoint}: {error}") from error
    export_model(network, published_card(settings), output)
    return unused
