"""Loads the weights of PointDSC's authors, which users obtain themselves, into our network."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from o3d_lepard.errors import ModelError
from o3d_lepard.lightning_modules.networks.pointdsc import PointDSC
from o3d_lepard.model_file import PublishedPointDSCArchitecture

_MOST_MATCHES = 3000  # all of them go through the quadratic part
# The authors' inlier distance and length tolerance, for 3DMatch and for KITTI.
_RELEASES = (0.1, 0.1), (0.6, 1.2)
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


def import_pointdsc(
    state: Mapping[str, Tensor], checkpoint: Path, inlier_distance: float | None
) -> tuple[PointDSC, PublishedPointDSCArchitecture, list[str]]:
    """With the keys that the network has no use for."""
    network, unused = load_published_pointdsc(state)
    shape = network.start.out_features, len(network.blocks), _MOST_MATCHES
    settings = PublishedPointDSCArchitecture(*shape, *_distances(checkpoint, state, inlier_distance))
    return network, settings, [key for key in unused if key != "sigma_spat"]


def _distances(
    checkpoint: Path, state: Mapping[str, Tensor], inlier: float | None
) -> tuple[float, float, float]:
    """For inliers, consistency and refinement. Only the second is in the checkpoint, and not always."""
    settings, path = {}, checkpoint.absolute().parent.parent / "config.json"
    try:
        if path.is_file():
            given = json.loads(path.read_bytes())
            settings = {name: float(given[name]) for name in ("inlier_threshold", "sigma_d") if name in given}
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    tolerance = round(float(state["sigma_spat"]), 6) if "sigma_spat" in state else settings.get("sigma_d")
    inlier = (
        inlier or settings.get("inlier_threshold") or next((a for a, b in _RELEASES if b == tolerance), None)
    )
    if not inlier:
        raise ModelError(f"it does not hold its inlier distance, nor does {path}; give --inlier-distance")
    tolerance = tolerance or dict(_RELEASES).get(inlier, inlier)
    return inlier, tolerance, tolerance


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
