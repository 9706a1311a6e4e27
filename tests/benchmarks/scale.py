"""Time and peak memory by cloud size, each in a fresh process, from Python and from the command line."""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import open3d as o3d

import o3d_lepard
from o3d_lepard.demo import demo_pair
from o3d_lepard.poses import rms_gap

SIZES = 20_000, 70_000, 500_000, 5_000_000


def densified(points, size, rng):
    """Copies of the demo scan's points, scattered by half their spacing."""
    return rng.normal(points[rng.integers(len(points), size=size)], 0.01)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(size, effort):
    rng, (*scans, truth) = np.random.default_rng(0), demo_pair()
    source, target = (densified(scan, size, rng) for scan in scans)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        pose = o3d_lepard.register(source, target, effort=effort).transformation
        seconds.append(time.perf_counter() - start)
    megabytes = peak_megabytes()
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "a.ply"), Path(folder, "b.ply")
        for path, points in zip(paths, (source, target), strict=True):
            o3d.t.io.write_point_cloud(path, o3d.t.geometry.PointCloud(o3d.core.Tensor(points)))
        start = time.perf_counter()
        command = [sys.executable, "-m", "o3d_lepard", "register", *paths, "--effort", effort]
        subprocess.run(command, check=True, capture_output=True)
        cold = time.perf_counter() - start
    error = 1000 * rms_gap(scans[0], pose, truth)
    return (
        f"| {size:,} | {effort} | {np.median(seconds[1:]):.2f} | {megabytes:.0f} | {cold:.1f} | {error:.1f} |"
    )


def memory_over_calls(calls):
    """In megabytes, on crops of ever new sizes."""
    rng, (source, target, _), peaks = np.random.default_rng(0), demo_pair(), []
    for _ in range(calls):
        own, other = (
            scan[scan[:, 0] < np.quantile(scan[:, 0], rng.uniform(0.7, 1))] for scan in (source, target)
        )
        o3d_lepard.register(own, other).to_dict()
        peaks.append(peak_megabytes())
    return ", ".join(
        f"{peaks[count - 1]:.0f} MB after {count:,}" for count in (calls // 10, calls // 2, calls)
    )


if __name__ == "__main__":
    print("| Points per cloud | Effort | Python, s | Peak MB | Command, s | Error, mm |\n" + "|---" * 6 + "|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for job in [(SIZES[1], "thorough"), *((size, "auto") for size in SIZES)]:
            print(pool.submit(measure, *job).result(), flush=True)
        print("Peak over many calls:", pool.submit(memory_over_calls, 1000).result())
