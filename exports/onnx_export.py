"""Turns a trained network into a model file, and checks its graphs against torch."""

import json
import logging
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import safetensors.torch
import torch
from torch import Tensor

from o3d_lepard.errors import ModelError
from o3d_lepard.exports.graphs import UNITS, UnitModule, unit_inputs
from o3d_lepard.lightning_modules.examples import make_example
from o3d_lepard.lightning_modules.networks.lepard import Lepard
from o3d_lepard.lightning_modules.scenes.pairs import endless_pairs
from o3d_lepard.model_file import WEIGHTS, ModelCard, ModelFile
from o3d_lepard.pyramid import Pyramid
from o3d_lepard.runtime import Runtime

OPSET = 18
IR_VERSION = 10


def export_model(network: Lepard, card: ModelCard, path: Path) -> None:
    """Writes nothing unless the graphs agree with torch on pairs of other sizes than the traced one."""
    weights = safetensors.torch.save(
        {name: value.half().cpu() for name, value in network.state_dict().items()}
    )
    network = deepcopy(network).cpu().eval()
    network.load_state_dict(safetensors.torch.load(weights))
    inputs = _sample_inputs(network, card, "room", share=0.4)
    graphs = {name: _export_unit(network, name, inputs[name], weights) for name in UNITS}
    model = ModelFile(card, weights, graphs)
    check_against_torch(model, network)
    model.write(path)


def check_against_torch(model: ModelFile, network: Lepard) -> None:
    runtime = Runtime(model, "cpu")
    for scene, share in (("street", 1.0), ("object", 0.2)):
        for name, inputs in _sample_inputs(network, model.card, scene, share).items():
            unit = UNITS[name]
            with torch.no_grad():
                expected = unit.run(network, *inputs)
            found = runtime.run(
                name, {key: value.numpy() for key, value in zip(unit.inputs, inputs, strict=True)}
            )
            for output, value in zip(unit.outputs, expected, strict=True):
                # Near ties reorder matches and turn the odd normal, so a few values may differ.
                same_shape = found[output].shape == value.shape
                if not same_shape or np.isclose(found[output], value.numpy(), 1e-2, 1e-3).mean() < 0.9:
                    raise ModelError(f"the exported {name} graph disagrees with torch on {output}")


def _sample_inputs(
    network: Lepard, card: ModelCard, scene: str, share: float
) -> dict[str, tuple[Tensor, ...]]:
    rng = np.random.default_rng(0)
    example = make_example(rng, next(endless_pairs(rng, {scene: 1})), card.architecture.budgets, share)
    source, target = (Pyramid(*(torch.from_numpy(field)[None] for field in cloud)) for cloud in example[:2])
    return unit_inputs(network, source, target, torch.from_numpy(example.pose)[None])


def _export_unit(network: Lepard, name: str, inputs: tuple[Tensor, ...], weights: bytes) -> bytes:
    unit = UNITS[name]
    logging.getLogger("torch.onnx").setLevel(
        logging.ERROR
    )  # it lists each torchvision operator that it lacks
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            UnitModule(network, unit).eval(),
            tuple(value.clone(memory_format=torch.contiguous_format) for value in inputs),
            input_names=unit.inputs,
            output_names=unit.outputs,
            dynamic_shapes=(tuple(map(_dynamic_axes, unit.inputs)),),
            opset_version=OPSET,
            optimize=False,  # it would fold the parameters into nameless copies
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    parameters = {f"network.{key}" for key in network.state_dict()}
    _detach_parameters(model.graph, parameters)
    model = onnxscript.optimizer.optimize(model)
    _attach_weights(model.graph, parameters, weights)
    _strip_traces(model)
    model.ir_version = IR_VERSION
    return model.SerializeToString()


def _dynamic_axes(name: str) -> dict[int, object] | None:
    if name.endswith(("pose", "voxels")):
        return None
    return {0 if name == "seeds" else 1: torch.export.Dim.DYNAMIC}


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
            name=key, data_type=onnx.TensorProto.FLOAT16, dims=header[key]["shape"], data_location="EXTERNAL"
        )
        for field, text in {"location": WEIGHTS, "offset": start + begin, "length": end - begin}.items():
            stored.external_data.add(key=field, value=str(text))
        graph.node.insert(0, onnx.helper.make_node("Cast", [key], [name], to=onnx.TensorProto.FLOAT))


def _strip_traces(model: onnx.ModelProto) -> None:
    """The exporter's metadata holds stack traces with this machine's paths."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info]
    for part in (*parts, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
