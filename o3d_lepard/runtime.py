"""Runs a model's graphs with ONNX Runtime, on CUDA where that really works and else on the CPU."""

import ctypes
import io
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from typing import Literal

import numpy as np

from o3d_lepard.errors import DeviceError, ModelError
from o3d_lepard.model_file import WEIGHTS, ModelFile
from o3d_lepard.parallel import usable_cores

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as ONNX Runtime loads

import onnxruntime as ort

type Device = Literal["auto", "cpu", "cuda"]

_WARNING, _ERROR, _FATAL = 2, 3, 4
_CUDA = "CUDAExecutionProvider"
_PROVIDERS = {
    # TF32 keeps ten bits of mantissa, too few for geometry.
    "cuda": [(_CUDA, {"use_tf32": 0}), "CPUExecutionProvider"],
    "cpu": ["CPUExecutionProvider"],
}


class Runtime:
    """`device` is the one in use. Each graph is loaded when it is first run."""

    def __init__(self, model: ModelFile, device: Device = "auto", threads: int | None = None) -> None:
        if device not in ("auto", *_PROVIDERS):
            raise DeviceError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
        self.model, self.threads = model, threads or usable_cores()
        self._sessions: dict[str, ort.InferenceSession] = {}
        self._loading = threading.Lock()
        self.device = "cpu"
        if device != "cpu":
            obstacle = _cuda_obstacle() or self._start_cuda()
            if obstacle and device == "cuda":
                raise DeviceError(f"CUDA does not work here: {obstacle}")

    def run(self, graph: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The graph takes from `inputs` those that it names."""
        with self._loading:
            if graph not in self._sessions:
                self._sessions[graph] = self._load(graph, self.device)
        session = self._sessions[graph]
        names = [output.name for output in session.get_outputs()]
        feed = {given.name: inputs[given.name] for given in session.get_inputs()}
        return dict(zip(names, session.run(names, feed), strict=True))

    def _start_cuda(self) -> str | None:
        """Moves to CUDA, or says why not. Only a run shows that the kernels suit the card."""
        points = np.eye(3, dtype=np.float32)[None]
        probe = {"source": points, "target": points, "weights": points.sum(1), "seeds": np.arange(2)}
        ort.set_default_logger_severity(_FATAL)  # a GPU without CUDA's libraries is no error of the user's
        try:
            with redirect_stdout(io.StringIO()):
                ort.preload_dlls()
            session = self._load("estimate", "cuda")
            if _CUDA not in session.get_providers():
                return "ONNX Runtime cannot load CUDA 13 and cuDNN 9; install o3d-lepard's `cuda` extra"
            session.run(None, probe)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            return str(error)
        finally:
            ort.set_default_logger_severity(_WARNING)
        self._sessions["estimate"], self.device = session, "cuda"
        return None

    def _load(self, graph: str, device: str) -> ort.InferenceSession:
        options = ort.SessionOptions()
        # Two clouds are encoded at once.
        options.intra_op_num_threads = max(1, self.threads // 2) if graph == "encode" else self.threads
        options.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # leaves the cores to the next step
        options.enable_mem_pattern = False  # it would keep a plan for every shape that it has seen
        options.use_deterministic_compute = True
        options.log_severity_level = _ERROR
        weights = self.model.weights
        options.add_external_initializers_from_files_in_memory([WEIGHTS], [weights], [len(weights)])
        try:
            return ort.InferenceSession(
                self.model.graphs[graph], options, _PROVIDERS[device], enable_fallback=0
            )
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot load the model's {graph} graph: {error}") from error


@cache
def _cuda_obstacle() -> str | None:
    """What rules CUDA out at a glance. ONNX Runtime lists it even with no GPU, and complains loudly."""
    if _CUDA not in ort.get_available_providers():
        return "this ONNX Runtime is a CPU build; install onnxruntime-gpu in its place"
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    return "the NVIDIA driver finds no usable GPU" if driver.cuInit(0) else None
