"""Builds and runs the C++ example, against the ONNX Runtime that `./run` installs under build/."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]


def runtime_folder(device):
    return ROOT / "build" / f"onnxruntime-{device}"


def build_example(folder, device):
    settings = f"-DCMAKE_PREFIX_PATH={runtime_folder(device)}", "-DCMAKE_BUILD_TYPE=Release"
    strict = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    subprocess.run(["cmake", "-S", ROOT / "exports" / "cpp", "-B", folder, *settings, strict], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "example"


def run_example(example, graph, pairs, device="cpu", options=()):
    """A dictionary for each pair. Raises a RuntimeError with the program's message."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{k}.xyz") for k in range(2 * len(pairs))]
        for path, points in zip(files, (own for pair in pairs for own in pair), strict=True):
            np.savetxt(path, points, "%.13g")
        done = subprocess.run([example, graph, device, *options, *files], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines()]
