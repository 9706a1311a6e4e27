"""The C++ host on real scans, beside one full-budget pass in Python and Open3D's RANSAC with ICP."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import typer
from peers import PROTOCOLS

from o3d_lepard import register, search
from o3d_lepard.evaluation import datasets, peers, report, scoring
from o3d_lepard.exports.standalone.writing import write_standalone
from o3d_lepard.model_file import SHIPPED_LEPARD
from o3d_lepard.progress import with_progress

sys.path.append(str(Path(__file__).parents[1]))
from cpp_host import build_example, run_example

GPU_BATCH = 16
PEER_PAIRS = 5  # enough for its time, which is long


class Answer:
    def __init__(self, printed):
        self.transformation, self.trusted = np.array(printed["transformation"]), printed["trusted"]


def host_outcomes(example, graph, device, known, protocol):
    """The pairs are first only collected, so that one process serves them all."""
    posed = {}

    def collect(source, target, voxel):
        posed[source.tobytes()] = source, target
        return np.eye(4)

    scoring.run_methods(known, {"": collect}, protocol)
    warm_up = list(posed.values())[:GPU_BATCH] if device == "cuda" else [next(iter(posed.values()))]
    printed = run_example(example, graph, [*warm_up, *posed.values()], device)[len(warm_up) :]
    answers = dict(zip(posed, printed, strict=True))
    outcomes = scoring.run_methods(known, {"": lambda own, *_: Answer(answers[own.tobytes()])}, protocol)[""]
    return [own._replace(seconds=line["seconds"]) for own, line in zip(outcomes, printed, strict=True)]


def main(scans: Path, pairs: int | None = None, device: str = "cpu", graph: Path | None = None):
    """SCANS holds 3dmatch/, kitti/ and dragon/. GRAPH saves exporting the shipped model."""
    search.ROUNDS["fast"] = (search.Round((1.0,), 6),)
    python = {"Python, one full pass": lambda source, target, _: register(source, target, effort="fast")}
    with tempfile.TemporaryDirectory() as scratch:
        example, results = build_example(Path(scratch), device), {}
        if graph is None:
            write_standalone(SHIPPED_LEPARD, graph := Path(scratch, "single.onnx"))
        hosts = {"C++, CPU": (graph, "cpu")}
        if device == "cuda":
            write_standalone(SHIPPED_LEPARD, batched := Path(scratch, "batched.onnx"), batch=GPU_BATCH)
            hosts |= {"C++, CUDA": (graph, "cuda"), f"C++, CUDA, {GPU_BATCH} at once": (batched, "cuda")}
        for folder, protocol in PROTOCOLS.items():
            for name, known in datasets.find_sets(scans / folder).items():
                known = scoring.sample_pairs(known, pairs)
                outcomes = {
                    host: host_outcomes(example, *own, known, protocol) for host, own in hosts.items()
                }
                outcomes |= scoring.run_methods(with_progress(known, name), python, protocol)
                few = scoring.sample_pairs(known, PEER_PAIRS)
                outcomes |= scoring.run_methods(few, {"Open3D RANSAC": peers.open3d_ransac}, protocol)
                results[name] = {method: scoring.summarise(own) for method, own in outcomes.items()}
    report.print_table(results)


if __name__ == "__main__":
    typer.run(main)
