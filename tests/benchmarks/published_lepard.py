"""Time and memory of the published Lepard at full size and with random weights, on two 3DMatch fragments."""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import typer

from o3d_lepard.evaluation.datasets import find_sets
from o3d_lepard.evaluation.known_pairs import load_pair

USUAL_POINTS = 19_500


def export(path):
    from o3d_lepard.exports.finishing import finish
    from o3d_lepard.lightning_modules.published_modules import PublishedLepardModule
    from o3d_lepard.lightning_modules.recipe import Recipe

    finish(PublishedLepardModule.from_model(Recipe.load("published-lepard")), path, 0)


def measure(path, source, target):
    from o3d_lepard.matchers import load_matcher

    matcher, seconds = load_matcher(path, "cpu", None), []
    for _ in range(4):
        start = time.perf_counter()
        matcher.match(source, target)
        seconds.append(time.perf_counter() - start)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return f"{len(source):,} and {len(target):,} points: {np.median(seconds[1:]):.2f} s, {megabytes:.0f} MB"


def main(scans: Path, model: Path | None = None):
    """SCANS holds 3dmatch/. MODEL saves the export."""
    pairs = map(load_pair, find_sets(scans / "3dmatch")["3DMatch"][::10])
    pair = min(pairs, key=lambda own: sum(abs(len(points) - USUAL_POINTS) for points in own[:2]))
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        model = model or Path(folder, "model.zip")
        if not model.exists():
            fresh.submit(export, model).result()
        print(fresh.submit(measure, model, *pair[:2]).result())


if __name__ == "__main__":
    typer.run(main)
