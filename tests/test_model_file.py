import json
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import o3d_lepard
from o3d_lepard import runtime
from o3d_lepard.model_file import SHIPPED_LEPARD, SHIPPED_POINTDSC, LepardArchitecture, ModelFile


@pytest.fixture(scope="module")
def model():
    return ModelFile.read(SHIPPED_LEPARD)


def test_a_model_is_used_by_its_path_and_reloaded_when_it_changes(model, room, room_result, tmp_path):
    path = tmp_path / "model.zip"
    model.write(path)
    assert o3d_lepard.register(*room[:2], matcher=path).to_dict() == room_result.to_dict()
    replace(model, card=replace(model.card, verdict={"constant": -9})).write(path)
    assert not o3d_lepard.register(*room[:2], matcher=str(path)).trusted


def flip_a_weight(data):
    return data[:99999] + bytes([data[99999] ^ 1]) + data[100000:]


@pytest.mark.parametrize("damage", [flip_a_weight, lambda data: data[:-5000], lambda data: b""])
def test_a_damaged_model_is_named(room, tmp_path, damage):
    (tmp_path / "model.zip").write_bytes(damage(SHIPPED_LEPARD.read_bytes()))
    with pytest.raises(o3d_lepard.ModelError, match=r"model\.zip is damaged"):
        o3d_lepard.register(*room[:2], matcher=tmp_path / "model.zip")


def test_missing_newer_and_unloadable_models_are_named(model, room, tmp_path):
    with zipfile.ZipFile(tmp_path / "newer.zip", "w") as archive:
        archive.writestr("model.json", json.dumps({"format_version": 99}))
    replace(model, graphs=model.graphs | {"match": b"junk"}).write(tmp_path / "junk.zip")
    for name, cause in {
        "none.zip": "no model file",
        "newer.zip": "version 99",
        "junk.zip": "match graph",
        SHIPPED_POINTDSC: "is a pointdsc model, and a lepard one is needed",
    }.items():
        with pytest.raises(o3d_lepard.ModelError, match=cause):
            o3d_lepard.register(*room[:2], matcher=tmp_path / name)


@pytest.mark.parametrize(
    ("path", "name"),
    [*((SHIPPED_LEPARD, name) for name in LepardArchitecture.graphs), (SHIPPED_POINTDSC, "estimate")],
)
def test_unzipped_graphs_load_in_any_host(tmp_path, path, name):
    model = ModelFile.read(path)
    zipfile.ZipFile(path).extractall(tmp_path)
    onnxruntime.InferenceSession(tmp_path / f"{name}.onnx", providers=["CPUExecutionProvider"])
    graph = onnx.load_from_string(model.graphs[name])
    assert (graph.ir_version, [(o.domain, o.version) for o in graph.opset_import]) == (10, [("", 18)])
    assert b".py" not in model.graphs[name]


def test_the_estimate_graph_stays_finite_without_any_support(model, rng):
    source, target = rng.normal(0, 50, (2, 1, 20, 3)).astype(np.float32)
    inputs = {
        "source": source,
        "target": target,
        "weights": np.zeros((1, 20), np.float32),
        "seeds": np.arange(4),
    }
    found = runtime.Runtime(model, "cpu").run("estimate", inputs)
    assert np.isfinite(found["poses"]).all()
    assert not found["support"].any()


@pytest.mark.skipif(runtime._cuda_obstacle() is None, reason="this machine has a GPU")
@pytest.mark.parametrize("driver_answers", [False, True])
def test_without_cuda_auto_takes_the_cpu_and_cuda_is_refused(model, monkeypatch, driver_answers, capfd):
    if driver_answers:
        monkeypatch.setattr(runtime, "_cuda_obstacle", lambda: None)
    assert runtime.Runtime(model, "auto").device == "cpu"
    assert capfd.readouterr() == ("", "")
    with pytest.raises(o3d_lepard.DeviceError, match=r"CUDA does not work here: \w"):
        runtime.Runtime(model, "cuda")


@pytest.mark.gpu
@pytest.mark.skipif(runtime._cuda_obstacle() is not None, reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(room):
    on_gpu, on_cpu = (o3d_lepard.register(*room[:2], device=device) for device in ("cuda", "cpu"))
    assert (on_gpu.device, on_cpu.device) == ("cuda", "cpu")
    np.testing.assert_allclose(on_gpu.transformation, on_cpu.transformation, atol=3e-3)
