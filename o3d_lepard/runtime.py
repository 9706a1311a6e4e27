"""Runs a model's graphs with ONNX Runtime, on CUDA where that really works and else on the CPU."""

import ctypes
import io
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache, lru_cache
from numbers import Integral
from pathlib import Path
from typing import Literal

import numpy as np

from o3d_lepard.errors import DeviceError, InputError, ModelError
from o3d_lepard.match_graph import FEWEST_ROWS, build_match_graph
from o3d_lepard.matches import PointMatches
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
        self.model, self.threads = model, threads or usable_cores()
        # By process: a fork inherits sessions and locks, but not the threads that they wait for.
        self._sessions: dict[tuple[int, str], ort.InferenceSession] = {}
        self._loading: dict[int, threading.Lock] = {}
        self.device = "cpu"
        if device != "cpu":
            obstacle = _cuda_obstacle() or self._start_cuda()
            if obstacle and device == "cuda":
                raise DeviceError(f"CUDA does not work here: {obstacle}")

    def run(self, graph: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The graph takes from `inputs` those that it names."""
        key = os.getpid(), graph
        with self._loading.setdefault(key[0], threading.Lock()):
            if key not in self._sessions:
                self._sessions[key] = self._load(graph, self.device)
        session = self._sessions[key]
        names = [output.name for output in session.get_outputs()]
        feed = {given.name: inputs[given.name] for given in session.get_inputs()}
        return dict(zip(names, session.run(names, feed), strict=True))

    def _start_cuda(self) -> str | None:
        """Moves to CUDA, or says why not. Only a run shows that the kernels suit the card."""
        points = np.eye(FEWEST_ROWS, 3)
        graph = build_match_graph(PointMatches(points, points, np.ones(FEWEST_ROWS)), 1.0)
        probe = {name: array[None] for name, array in graph._asdict().items()} | {"seeds": np.arange(2)}
        probe |= {"weights": probe["confidence"], "points": probe["source"]}
        ort.set_default_logger_severity(_FATAL)  # a GPU without CUDA's libraries is no error of the user's
        try:
            with redirect_stdout(io.StringIO()):
                ort.preload_dlls()
            session = self._load("estimate", "cuda")
            if _CUDA not in session.get_providers():
                return "ONNX Runtime cannot load CUDA 13 and cuDNN 9; install o3d-lepard's `cuda` extra"
            session.run(None, {given.name: probe[given.name] for given in session.get_inputs()})
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            return str(error)
        finally:
            ort.set_default_logger_severity(_WARNING)
        self._sessions[os.getpid(), "estimate"], self.device = session, "cuda"
        return None

    def _load(self, graph: str, device: str) -> ort.InferenceSession:
        options = ort.SessionOptions()
        # Two clouds are encoded at once, and a body is matched both ways at once.
        is_shared = graph == "encode" or self.model.card.architecture.method == "deformable"
        options.intra_op_num_threads = max(1, self.threads // 2) if is_shared else self.threads
        # Leaves the cores to the next step.
        options.add_session_config_entry("session.force_spinning_stop", "1")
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


def check_hardware(device: object, threads: object) -> None:
    if device not in ("auto", *_PROVIDERS):
        raise DeviceError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    if threads is not None and not (isinstance(threads, Integral) and int(threads) > 0):
        raise InputError(f"threads must be a positive whole number, not {threads!r}")


def load_runtime(path: Path, device: Device, threads: int | None, method: str | None = None) -> Runtime:
    """Loads a model once for all calls, and again when its file has changed."""
    check_hardware(device, threads)
    runtime = _load_runtime(path, path.stat().st_mtime_ns if path.is_file() else None, device, threads)
    runtime.model.require(method, path, or_published=True)
    return runtime


@lru_cache(maxsize=6)
def _load_runtime(path: Path, modified: int | None, device: Device, threads: int | None) -> Runtime:
    return Runtime(ModelFile.read(path), device, threads)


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
