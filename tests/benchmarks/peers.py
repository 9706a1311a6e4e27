"""Recall and time on real scans, beside Open3D's RANSAC and KISS-Matcher, each followed by ICP."""

import pickle
import subprocess
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import typer

from o3d_lepard import search
from o3d_lepard.evaluation import datasets, peers, report, scoring
from o3d_lepard.poses import make_pose
from o3d_lepard.progress import with_progress

# The peers get the voxel size that a practised user would pick.
PROTOCOLS = {
    "3dmatch": scoring.Protocol(peer_voxel=0.05),
    "kitti": scoring.Protocol(max_shift=0.6, peer_voxel=0.3),
    "dragon": scoring.Protocol(max_shift=0.005, peer_voxel=0.002),
}
KISS_VOXEL = 0.3  # it clamps its noise bounds in metres, so the clouds are scaled to its default voxel


def kiss_matcher(worker, source, target, voxel):
    scale = KISS_VOXEL / voxel
    pickle.dump((np.float32(source * scale), np.float32(target * scale), KISS_VOXEL), worker.stdin)
    worker.stdin.flush()
    rotation, shift = pickle.load(worker.stdout)
    pose = make_pose(np.array(rotation), np.array(shift) / scale)
    return peers.open3d_icp(peers.thinned(source, voxel), peers.with_normals(target, voxel), pose, voxel)


def draw(results, path):
    from matplotlib import pyplot, ticker

    names = "3DMatch", "3DLoMatch", "kitti"
    figure, axes = pyplot.subplots(1, len(names), figsize=(10, 3.2), sharey=True, layout="constrained")
    for axis, name in zip(axes, names, strict=True):
        for (method, own), marker in zip(results[name].items(), "oooss", strict=True):
            axis.plot(1000 * own.mean_seconds, 100 * own.recall, marker, label=method)
        axis.set(title=name, xscale="log", xlabel="Mean time, ms", xlim=(40, 20_000), ylim=(0, 103))
        axis.xaxis.set_major_formatter(ticker.ScalarFormatter())
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("Recall, %")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path)


def main(scans: Path, kiss_python: Path, pairs: int | None = None, plot: Path | None = None):
    """SCANS holds 3dmatch/, kitti/ and dragon/. KISS_PYTHON is a Python 3.12 with kiss-matcher.

    PLOT adds the other efforts, and needs matplotlib.
    """
    command = [kiss_python, Path(__file__).with_name("kiss_worker.py")]
    results, pooled = {}, defaultdict(list)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        methods = {
            f"o3d-lepard, {effort}": scoring.standard_methods(effort=effort)["o3d-lepard"]
            for effort in (search.ROUNDS if plot else ["auto"])
        } | {"Open3D RANSAC": peers.open3d_ransac, "KISS-Matcher": partial(kiss_matcher, worker)}
        for folder, protocol in PROTOCOLS.items():
            for name, known in datasets.find_sets(scans / folder).items():
                chosen = with_progress(scoring.sample_pairs(known, pairs), name)
                outcomes = scoring.run_methods(chosen, methods, protocol)
                results[name] = {method: scoring.summarise(own) for method, own in outcomes.items()}
                for method, own in outcomes.items():
                    pooled[method] += own
    results["all"] = {method: scoring.summarise(own) for method, own in pooled.items()}
    report.print_table(results)
    if plot:
        draw(results, plot)


if __name__ == "__main__":
    typer.run(main)
