"""Writes a self-contained graph for a model, after checking it against torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from o3d_lepard.atomic import replacing
from o3d_lepard.demo import demo_pair
from o3d_lepard.errors import ModelError
from o3d_lepard.exports.onnx_export import serialised, simplify, trace
from o3d_lepard.exports.standalone.estimator import FEWEST_MATCHES, SEEN_MATCHES, Estimated, Estimation
from o3d_lepard.exports.standalone.matchers import DeformableMatcher, GivenMatches
from o3d_lepard.exports.standalone.preparation import LARGEST
from o3d_lepard.exports.standalone.rigid import Registered, Registration
from o3d_lepard.lightning_modules.networks.deformable import DeformableLepard
from o3d_lepard.lightning_modules.networks.lepard import Lepard
from o3d_lepard.lightning_modules.networks.narrow_pointdsc import NarrowPointDSC
from o3d_lepard.model_file import SHIPPED_POINTDSC, ModelFile
from o3d_lepard.points import FEWEST_POINTS
from o3d_lepard.poses import move
from o3d_lepard.runtime import ort

FORMAT_VERSION = 1
MOST_ROWS = 1 << 25


class _Graph(NamedTuple):
    kind: str
    module: nn.Module
    outputs: tuple[str, ...]
    models: list[ModelFile]


class _Interface(nn.Module):
    """Without a batch, inputs and outputs have no leading axis."""

    def __init__(self, network: nn.Module, is_batched: bool) -> None:
        super().__init__()
        self.network, self.is_batched = network, is_batched

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.is_batched:
            return tuple(self.network(*inputs))
        return tuple(output[0] for output in self.network(*(value[None] for value in inputs)))


def write_standalone(
    model: Path, output: Path, estimator: Path | None = None, batch: int | None = None
) -> None:
    """What the graph does follows from the model. `estimator` is the PointDSC that joins a rigid Lepard."""
    graph = _build(model, estimator)
    module, is_matched = _Interface(graph.module, batch is not None), graph.kind == "estimation"
    rows = [torch.export.Dim(name) for name in (("K", "K") if is_matched else ("N", "M"))]
    axes = tuple({int(batch is not None): own} for own in rows) + (None,) * is_matched
    traced = trace(module, _sample(is_matched, batch, step=3), axes, graph.outputs)
    metadata: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "kind": graph.kind,
        "batch": batch or 0,
        "fewest_rows": FEWEST_MATCHES if is_matched else FEWEST_POINTS,
        "most_rows": MOST_ROWS,
        "largest_coordinate": LARGEST,
        "models": json.dumps([own.card.to_dict() for own in graph.models]),
    } | ({"seen_matches": SEEN_MATCHES} if is_matched else {})
    simplify(traced)
    content = serialised(traced, {f"o3d_lepard.{key}": str(own) for key, own in metadata.items()})
    _check(content, module, _sample(is_matched, batch, step=2), graph.outputs)
    with replacing(output) as draft:
        draft.write_bytes(content)


def _build(path: Path, estimator: Path | None) -> _Graph:
    model = ModelFile.read(path)
    method = model.card.architecture.method
    if estimator and method != "lepard":
        raise ModelError(f"an estimator joins only a rigid Lepard, and {path} is a {method} model")
    match method:
        case "lepard":
            pointdsc = ModelFile.read(estimator := estimator or SHIPPED_POINTDSC)
            pointdsc.require("pointdsc", estimator)
            module = Registration(_network(Lepard, model), model.card, _network(NarrowPointDSC, pointdsc))
            return _Graph("registration", module, Registered._fields, [model, pointdsc])
        case "deformable":
            matcher = DeformableMatcher(_network(DeformableLepard, model), model.card)
            return _Graph("deformable", matcher, GivenMatches._fields, [model])
        case "pointdsc":
            return _Graph(
                "estimation", Estimation(_network(NarrowPointDSC, model)), Estimated._fields, [model]
            )
    raise ModelError(f"{path} is a {method} model; only the narrow networks fit into one graph")


def _network[Network: (Lepard, DeformableLepard, NarrowPointDSC)](
    kind: type[Network], model: ModelFile
) -> Network:
    network = kind(model.card.architecture)
    network.load_state_dict(safetensors.torch.load(model.weights))
    return network.eval()


def _sample(is_matched: bool, batch: int | None, step: int) -> dict[str, Tensor]:
    source, target, truth = demo_pair()
    inputs = {"source": source[::step], "target": target[::step]}
    if is_matched:
        ends = move(inputs["source"], truth)
        is_right = np.arange(len(ends))[:, None] % 4 == 0
        ends = np.where(is_right, ends, np.random.default_rng(0).permutation(ends))
        inputs |= {"target": ends, "inlier_distance": np.array(0.1)}
    tensors = {name: torch.tensor(array, dtype=torch.float32) for name, array in inputs.items()}
    return {name: torch.stack([own] * batch) if batch else own for name, own in tensors.items()}


def _check(content: bytes, module: nn.Module, inputs: dict[str, Tensor], outputs: tuple[str, ...]) -> None:
    """Rounding shifts the voxel grids and so the matches, whose total confidence need only be alike."""
    session = ort.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = dict(
        zip(outputs, session.run(None, {name: own.numpy() for name, own in inputs.items()}), strict=True)
    )
    with torch.no_grad():
        expected = {name: own.numpy() for name, own in zip(outputs, module(*inputs.values()), strict=True)}
    for name in found.keys() & {"match_confidences", "inlier_probabilities"}:
        if not np.allclose(found[name].sum(-1), expected[name].sum(-1), rtol=0.4, atol=3):
            raise ModelError(f"the exported graph disagrees with torch on {name}")
    has_pose = "transformation" in found and np.all(expected.get("trusted", True))
    if has_pose and not np.allclose(found["transformation"], expected["transformation"], atol=0.05):
        raise ModelError("the exported graph disagrees with torch on the pose")
