"""Prints, as JSON, which provider ONNX Runtime gives each operator of a graph, on a machine with no GPU.

NVIDIA's libraries are replaced by ones that do nothing. So the CUDA provider's own lists of operators and
types decide, and it refuses a graph that it could not replay; but no kernel runs.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

ALLOCATE = "(void **place, unsigned long size) { *place = __builtin_calloc(size, 1); return 0; }"
BODIES = {"cudaMalloc": ALLOCATE, "cudaMallocHost": ALLOCATE}


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def load_stand_ins(provider, folder):
    by_library = {name: [] for name in re.findall(r"\t(libcu\S+) =>", output_of("ldd", provider))}
    for name, library in re.findall(r" U (cu\w+|__cuda\w+)(?:@(\S+))?", output_of("nm", "-D", provider)):
        by_library[library or "libcuda.so.1"].append(f"int {name}{BODIES.get(name, '() { return 0; }')}\n")
    for library, functions in by_library.items():
        (folder / "stub.c").write_text("".join(functions))
        options = f"-Wl,-soname,{library},--default-symver"
        output_of("cc", "-shared", "-fPIC", options, "-o", folder / library, folder / "stub.c")
        ctypes.CDLL(folder / library, ctypes.RTLD_GLOBAL)


with tempfile.TemporaryDirectory() as scratch:
    load_stand_ins(Path(ort.capi.__file__).with_name("libonnxruntime_providers_cuda.so"), Path(scratch))
options = ort.SessionOptions()
options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
cuda = "CUDAExecutionProvider", {"enable_cuda_graph": int("--replay" in sys.argv)}
session = ort.InferenceSession(sys.argv[1], options, [cuda], enable_fallback=0)
placed = defaultdict(Counter)
for part in session.get_provider_graph_assignment_info():
    placed[part.ep_name].update(node.op_type for node in part.get_nodes())
print(json.dumps(placed))
