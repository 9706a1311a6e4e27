"""Loads the weights of the methods' authors, which users obtain themselves, into our networks."""

import re
from collections.abc import Mapping

from torch import Tensor

from o3d_lepard.errors import ModelError
from o3d_lepard.lightning_modules.networks.pointdsc import PointDSC

_NONLOCAL = r"encoder.blocks.NonLocal_layer_\1"
_POINTDSC_NAMES = {
    r"feature_tolerance": "sigma",
    r"start": "encoder.layer0",
    r"head\.0": "classification.0",
    r"head\.1": "classification.2",
    r"head\.2": "classification.4",
    r"blocks\.(\d+)\.enter\.linear": r"encoder.blocks.PointCN_layer_\1.0",
    r"blocks\.(\d+)\.enter\.norm": r"encoder.blocks.PointCN_layer_\1.1",
    r"blocks\.(\d+)\.(q|k|v)[a-z]+": rf"{_NONLOCAL}.projection_\2",
    r"blocks\.(\d+)\.message\.0\.linear": f"{_NONLOCAL}.fc_message.0",
    r"blocks\.(\d+)\.message\.0\.norm": f"{_NONLOCAL}.fc_message.1",
    r"blocks\.(\d+)\.message\.1\.linear": f"{_NONLOCAL}.fc_message.3",
    r"blocks\.(\d+)\.message\.1\.norm": f"{_NONLOCAL}.fc_message.4",
    r"blocks\.(\d+)\.message\.2": f"{_NONLOCAL}.fc_message.6",
}


def published_pointdsc_key(name: str) -> str:
    """The authors' key for one of our parameters or buffers."""
    return next(
        re.sub(ours, theirs, name) for ours, theirs in _POINTDSC_NAMES.items() if re.match(ours, name)
    )


def load_published_pointdsc(state: Mapping[str, Tensor]) -> tuple[PointDSC, list[str]]:
    """The network, of the size that `state` has, and the keys that it has no use for."""
    try:
        blocks = sum(key.endswith("projection_q.weight") for key in state)
        network = PointDSC(len(state["encoder.layer0.weight"]), blocks)
        keys = {name: published_pointdsc_key(name) for name in network.state_dict()}
        # Their linear maps are convolutions of length one.
        network.load_state_dict(
            {n: state[k][..., 0] if state[k].ndim == 3 else state[k] for n, k in keys.items()}
        )
    except KeyError as error:
        raise ModelError(f"it is not a PointDSC checkpoint: it lacks {error}") from error
    except RuntimeError as error:
        raise ModelError(f"it is not a PointDSC checkpoint: {error}") from error
    return network.eval(), sorted(state.keys() - keys.values())
