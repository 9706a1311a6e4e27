"""How well `trusted` and `confidence` tell right poses from wrong ones, on real and on generated scans."""

from itertools import islice
from pathlib import Path

import numpy as np
import typer
from scipy.spatial.transform import Rotation

import o3d_lepard
from o3d_lepard.evaluation import datasets, scoring
from o3d_lepard.exports.calibration import is_right
from o3d_lepard.files import read_scan
from o3d_lepard.lightning_modules.scenes.trials import endless_trials
from o3d_lepard.poses import make_pose, move, random_rotation, uncentred


def outcome(source, target, truth, start=None, init=None):
    """Whether the pose is right, whether it is trusted, and its confidence. No truth means no right pose."""
    start = np.eye(4) if start is None else start
    result = o3d_lepard.register(move(source, start), target, init=init)
    if truth is None:
        return False, result.trusted, result.confidence
    right = is_right(source, target, truth, result.voxel_size)(result.transformation @ start)
    return right, result.trusted, result.confidence


def calibration_error(right, confidence):
    """The mean gap between confidence and the share of right poses, over ten bins, weighted by size."""
    bins = np.minimum(confidence * 10, 9).astype(int)
    return np.abs(np.bincount(bins, confidence - right)).sum() / len(right)


def report(name, outcomes):
    right, trusted, confidence = np.array(list(outcomes), float).T
    counts = len(right), right.sum(), right @ trusted, (1 - right) @ trusted
    cells = [
        name,
        *(f"{count:,.0f}" for count in counts),
        f"{100 * calibration_error(right, confidence):.1f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def scans_of(pair):
    return read_scan(pair.source).points, read_scan(pair.target).points


def scrambled(pairs, rng):
    for pair in pairs:
        yield outcome(*scans_of(pair), pair.truth, make_pose(random_rotation(rng), rng.normal(size=3)))


def nearly_aligned(pairs, rng):
    """Off by about 3 degrees, and by 2% of the scan's size."""
    for pair in pairs:
        source, target = scans_of(pair)
        turn = Rotation.from_rotvec(rng.normal(0, 0.03, 3)).as_matrix()
        nudge = make_pose(turn, rng.normal(0, 0.04 * source.std(0).max(), 3))
        yield outcome(source, target, pair.truth, pair.truth @ uncentred(nudge, *[source.mean(0)] * 2))


def from_different_scenes(pairs, rng):
    while True:
        own, other = (pairs[index] for index in rng.integers(len(pairs), size=2))
        if own.source.parent != other.target.parent:
            yield outcome(scans_of(own)[0], scans_of(other)[1], None, make_pose(random_rotation(rng)))


def main(scans: Path, pairs: int | None = None, others: int = 200):
    """SCANS holds 3dmatch/, kitti/ and dragon/. PAIRS are for the first row, OTHERS for the rest."""
    rng, folders = np.random.default_rng(0), ("3dmatch", "kitti", "dragon")
    pooled = [pair for name in folders for own in datasets.find_sets(scans / name).values() for pair in own]
    rooms = [pair for pair in pooled if pair.information is not None]
    some = scoring.sample_pairs(pooled, others)
    print("| Pairs | Count | Right | Trusted, right | Trusted, wrong | Calibration error, points |")
    print("|---" * 6 + "|")
    report("Real, randomly posed", scrambled(scoring.sample_pairs(pooled, pairs), rng))
    report("Real, nearly aligned", nearly_aligned(some, rng))
    report("Real, in the sensors' frames", (outcome(*scans_of(pair), pair.truth) for pair in some))
    report("Real, from different scenes", islice(from_different_scenes(rooms, rng), others))
    trials = islice(endless_trials(np.random.default_rng([6, 0])), others)
    report("Generated", (outcome(*t[:2], t.truth if t.related else None, init=t.init) for t in trials))


if __name__ == "__main__":
    typer.run(main)
