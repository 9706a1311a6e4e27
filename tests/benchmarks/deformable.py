"""The deformable registration beside Coherent Point Drift, and at a million points.

uv run --with pycpd python tests/benchmarks/deformable.py SCANS/deformable
"""

import resource
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import typer
from pycpd import DeformableRegistration

import o3d_lepard
from o3d_lepard.evaluation import datasets, measures, report, scoring, warps
from o3d_lepard.evaluation.known_pairs import load_pair
from o3d_lepard.poses import best_pose, move
from o3d_lepard.surface import Surface
from o3d_lepard.voxels import thin

CPD_POINTS = 1000  # its time grows with their cube


def coherent_point_drift(source, target):
    """With its default settings, on centred clouds of unit size. All points follow the thinned ones."""
    scale = np.linalg.norm(target.std(0))
    source, fixed = ((points - points.mean(0)) / scale for points in (source, target))
    few, other = (thin(points, Surface(points).voxel_for(CPD_POINTS)) for points in (source, fixed))
    moved = DeformableRegistration(X=other, Y=few).register()[0]
    return (source + measures.blended(moved - few, few, source)) * scale + target.mean(0)


def compare(pairs):
    rows = defaultdict(list)
    for pair in map(load_pair, pairs):
        places = pair.true_places()
        seen = measures.seen_by(pair.target, places, 0.04)
        methods = {
            "o3d-lepard": (lambda *clouds: o3d_lepard.register_deformable(*clouds).points, pair.source),
            "CPD": (coherent_point_drift, pair.source),
            "CPD, given the true rotation": (
                coherent_point_drift,
                move(pair.source, best_pose(pair.source, places)),
            ),
        }
        for name, (method, source) in methods.items():
            start = time.perf_counter()
            warped = method(source, pair.target)
            seconds = {"Seconds": time.perf_counter() - start}
            rows[f"{warps.overlap_class(seen)}: {name}"].append(
                warps.point_scores(warped, pair, seen) | seconds
            )
    report.print_paper_table({name: warps.means(own) for name, own in sorted(rows.items())})


def grow(pair):
    rng = np.random.default_rng(0)
    for count in 100_000, 1_000_000, 3_000_000:
        clouds = [rng.normal(rng.choice(points, count), 0.002) for points in pair[:2]]
        start = time.perf_counter()
        o3d_lepard.register_deformable(*clouds)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{count:>9,} points each: {time.perf_counter() - start:.2f} s, and {peak:.0f} MB at the peak")


def main(folder: Path, pairs: int | None = None):
    known = scoring.sample_pairs([pair for own in datasets.find_sets(folder).values() for pair in own], pairs)
    o3d_lepard.register_deformable(*load_pair(known[0])[:2])  # loading is not timed
    grow(load_pair(known[0]))
    compare(known)


if __name__ == "__main__":
    typer.run(main)
