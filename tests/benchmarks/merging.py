"""Merging: real scenes beside Open3D's multiway recipe, and generated loops of any length."""

import resource
import sys
import time
from itertools import combinations
from pathlib import Path

import numpy as np
import typer

from o3d_lepard import register_many
from o3d_lepard.evaluation import datasets, peers, report, scoring
from o3d_lepard.evaluation.peers import registration
from o3d_lepard.plugins.multiway.evaluation import merge_tables, trajectory_error

sys.path.append(str(Path(__file__).parents[1]))
from walks import STEP, walk

VOXEL = 0.05
app = typer.Typer()


def open3d_pair_seconds(scans, sample):
    """What RANSAC, ICP and an information matrix would take on all pairs, from a sample of them."""
    began = time.perf_counter()
    clouds = [peers.with_normals(scan, VOXEL) for scan in scans]
    features = [peers.fpfh(cloud, VOXEL) for cloud in clouds]
    once, pairs = time.perf_counter() - began, list(combinations(range(len(scans)), 2))
    for a, b in np.random.default_rng(0).permutation(pairs)[:sample]:
        pose = peers.ransac_and_icp((clouds[a], clouds[b]), (features[a], features[b]), VOXEL)
        registration.get_information_matrix_from_point_clouds(clouds[a], clouds[b], 1.5 * VOXEL, pose)
    return once + (time.perf_counter() - began - once) * len(pairs) / min(sample, len(pairs))


@app.command()
def real(scans: Path, peer_pairs: int = 30):
    """SCANS holds 3dmatch/. Open3D's time leaves out its pose graph."""
    given = []

    def merge(clouds):
        given.append(clouds)
        return register_many(clouds).poses

    tables = merge_tables(datasets.require_sets(scans / "3dmatch"), merge, scoring.Protocol())
    for table, clouds in zip(tables.values(), given, strict=True):
        table["Open3D on all pairs, estimated seconds"] = open3d_pair_seconds(clouds, peer_pairs)
    report.print_paper_table(tables)


@app.command()
def loop(count: int = 500, shuffle: bool = False):
    """A closed walk of that many scans."""
    order = np.random.default_rng(0).permutation(count) if shuffle else range(count)
    scans, true = ([own[k] for k in order] for own in walk(count, loop=True))
    began = time.perf_counter()
    result = register_many(scans)
    table = {
        "Metres walked": count * STEP,
        "Placed": len(result.main),
        "Groups": len(result.groups),
        "Disputes": len(result.disputes),
        "Trajectory error, cm": 100
        * trajectory_error(*([own[k] for k in result.main] for own in (result.poses, true))),
        "Seconds": time.perf_counter() - began,
        "Peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    report.print_paper_table({f"{count} scans": table})


if __name__ == "__main__":
    app()
