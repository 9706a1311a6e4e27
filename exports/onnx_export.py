"""Turns a trained network into a model file, and checks its graphs against torch."""

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import safetensors.torch
import torch
from torch import Tensor, nn

from o3d_lepard.errors import ModelError
from o3d_lepard.exports.graphs import Unit, UnitModule, units
from o3d_lepard.exports.samples import sample_inputs
from o3d_lepard.lightning_modules.networks.estimation import squared_residuals
from o3d_lepard.model_file import WEIGHTS, ModelCard, ModelFile
from o3d_lepard.runtime import Runtime

OPSET = 18
IR_VERSION = 10
_TYPES = {"F16": onnx.TensorProto.FLOAT16, "F32": onnx.TensorProto.FLOAT}


def export_model(network: nn.Module, card: ModelCard, path: Path, like: ModelFile | None = None) -> None:
    """Writes nothing unless the graphs agree with torch on pairs of other sizes than the traced one.

    The graphs of a model `like` this one, with the same architecture, serve again, which saves a minute.
    """
    # The published networks keep their precision, so that they give their authors' results.
    stored = torch.float32 if card.architecture.method.startswith("published") else torch.float16
    weights = safetensors.torch.save(
        {name: value.to("cpu", stored).contiguous() for name, value in network.state_dict().items()}
    )
    network = deepcopy(network).cpu().eval()
    network.load_state_dict(safetensors.torch.load(weights))
    if like and like.card.architecture == card.architecture:
        graphs = like.graphs
    else:
        inputs = sample_inputs(network, card, "room", share=0.4)
        graphs = {
            name: export_unit(network, unit, inputs[name], weights) for name, unit in units(card).items()
        }
    model = ModelFile(card, weights, graphs)
    check_against_torch(model, network)
    model.write(path)


def check_against_torch(model: ModelFile, network: nn.Module) -> None:
    runtime = Runtime(model, "cpu")
    for scene, share in (("street", 1.0), ("object", 0.2)):
        for name, inputs in sample_inputs(network, model.card, scene, share).items():
            unit = units(model.card)[name]
            with torch.no_grad():
                expected = unit.run(network, *inputs)
            found = runtime.run(
                name, {key: value.numpy() for key, value in zip(unit.inputs, inputs, strict=True)}
            )
            for output, value in zip(unit.outputs, expected, strict=True):
                ours, theirs = found[output], value.numpy()
                if output in unit.ranked:
                    ours, theirs = (_support(own[:, :1], *inputs[:2]) for own in (ours, theirs))
                if ours.shape != theirs.shape or not _mostly_close(ours, theirs):
                    raise ModelError(f"the exported {name} graph disagrees with torch on {output}")


def _support(poses: np.ndarray, source: Tensor, target: Tensor) -> np.ndarray:
    """The matches that a pose explains. With fewer than three the pose is arbitrary."""
    return (squared_residuals(source, target, torch.from_numpy(poses)) < 1).sum(-1).clamp(min=3).numpy()


def _mostly_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Near ties reorder matches and turn the odd normal. Values that are zero on both sides do not count."""
    slack = 1e-3 * min(1, np.abs(theirs).max())
    telling = np.count_nonzero((np.abs(ours) > slack) | (np.abs(theirs) > slack))
    return bool(np.count_nonzero(~np.isclose(ours, theirs, 1e-2, slack)) <= 0.1 * telling)


def export_unit(network: nn.Module, unit: Unit, inputs: tuple[Tensor, ...], weights: bytes) -> bytes:
    axes = tuple(map(_dynamic_axes, unit.inputs))
    model = trace(UnitModule(network, unit), dict(zip(unit.inputs, inputs, strict=True)), axes, unit.outputs)
    parameters = {f"network.{key}" for key in network.state_dict()}
    _detach_parameters(model.graph, parameters)
    simplify(model)
    _attach_weights(model.graph, parameters, weights)
    return serialised(model)


def trace(
    module: nn.Module, inputs: Mapping[str, Tensor], axes: tuple[object, ...], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Of a `forward(*inputs)`. It is not optimised, which would leave the parameters nameless."""
    # It lists each torchvision operator that it lacks.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(value.clone(memory_format=torch.contiguous_format) for value in inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(axes,),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def simplify(model: onnx.ModelProto) -> None:
    """The full optimiser would double an export's time, and ONNX Runtime does the rest as it loads."""
    onnxscript.optimizer.fold_constants(model)
    onnxscript.optimizer.remove_unused_nodes(model)


def _dynamic_axes(name: str) -> dict[int, object] | None:
    if name.endswith(("pose", "voxels")):
        return None
    is_table = name.startswith(("neighbours_", "pools_"))
    is_unbatched = name.startswith(("seeds", "points_", "matched_rows_", "parents"))
    return dict.fromkeys((0, 1) if is_table else (0,) if is_unbatched else (1,), torch.export.Dim.DYNAMIC)


def _detach_parameters(graph: onnx.GraphProto, parameters: set[str]) -> None:
    """Makes inputs of the parameters, which the optimiser then leaves alone."""
    for tensor in [tensor for tensor in graph.initializer if tensor.name in parameters]:
        graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        graph.initializer.remove(tensor)


def _attach_weights(graph: onnx.GraphProto, parameters: set[str], weights: bytes) -> None:
    """Points each parameter at its bytes in the weights file. ONNX Runtime folds the casts as it loads."""
    start = 8 + int.from_bytes(weights[:8], "little")
    header = json.loads(weights[8:start])
    used = {name for node in graph.node for name in node.input}
    for value in [value for value in graph.input if value.name in parameters]:
        graph.input.remove(value)
    for name in sorted(parameters & used):
        key = name.removeprefix("network.")
        begin, end = header[key]["data_offsets"]
        stored = graph.initializer.add(
            name=key,
            data_type=_TYPES[header[key]["dtype"]],
            dims=header[key]["shape"],
            data_location="EXTERNAL",
        )
        for field, text in {"location": WEIGHTS, "offset": start + begin, "length": end - begin}.items():
            stored.external_data.add(key=field, value=str(text))
        graph.node.insert(0, onnx.helper.make_node("Cast", [key], [name], to=onnx.TensorProto.FLOAT))


def serialised(model: onnx.ModelProto, metadata: dict[str, str] | None = None) -> bytes:
    """Without the exporter's own metadata, which holds stack traces with this machine's paths."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info]
    for part in (*parts, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    onnx.helper.set_model_props(model, metadata or {})
    model.ir_version = IR_VERSION
    return model.SerializeToString()
