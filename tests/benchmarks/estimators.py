"""PointDSC beside Open3D's RANSAC and plain spectral matching, all on the same FPFH matches."""

import time
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

import numpy as np
import open3d as o3d
import typer

from o3d_lepard import plugins, read_cloud, selection
from o3d_lepard.candidates import votes
from o3d_lepard.estimators import load_estimator
from o3d_lepard.evaluation import datasets, peers, report, scoring
from o3d_lepard.matches import PointMatches
from o3d_lepard.nearest_descriptors import nearest_descriptors
from o3d_lepard.poses import rotation_error
from o3d_lepard.progress import with_progress

# The paper's voxel, and its limits on the rotation in degrees and on the shift.
PROTOCOLS = {("3dmatch", "3DMatch"): (0.05, 15, 0.3), ("kitti", "kitti"): (0.3, 5, 0.6)}


@lru_cache(maxsize=64)
def described(path, voxel):
    cloud = peers.with_normals(np.asarray(read_cloud(path).points), voxel)
    return cloud, peers.fpfh(cloud, voxel).data.T.copy()


def pointdsc(source, target, pairs, distance):
    checkers = peers.usual_checkers(distance)
    result = plugins.registration_pointdsc_based_on_correspondence(
        source, target, pairs, distance, checkers=checkers
    )
    _ = result.correspondence_set  # RANSAC's time includes its scores too
    return result.transformation


def ransac(source, target, pairs, distance):
    run = o3d.pipelines.registration.registration_ransac_based_on_correspondence
    return run(source, target, pairs, distance, checkers=peers.usual_checkers(distance)).transformation


def one_round(estimator, with_overlap):
    """One estimator's best supported pose, or the one that the clouds' overlap chooses."""
    runtime = load_estimator("pointdsc", "auto", None).runtime

    def method(source, target, pairs, distance):
        clouds, rows = (np.asarray(source.points), np.asarray(target.points)), np.asarray(pairs)
        matches = PointMatches(clouds[0][rows[:, 0]], clouds[1][rows[:, 1]], np.ones(len(rows)))
        poses = load_estimator(estimator, "auto", None)(matches, distance)
        if not with_overlap:
            poses = poses[[votes(matches, poses, distance).sum(1).argmax()]]
        return next(selection.likely_poses(clouds, matches, [poses], distance, runtime))

    return method


def main(scans: Path, pairs: int | None = None, parts: bool = False):
    """SCANS holds 3dmatch/ and kitti/. --parts leaves out RANSAC, and shows what each part adds."""
    methods = {"PointDSC": pointdsc, "Open3D RANSAC": ransac}
    if parts:
        methods = {"PointDSC": pointdsc} | {
            f"{name}, one round, by {'overlap' if with_overlap else 'support'}": one_round(name, with_overlap)
            for name in ("pointdsc", "spectral")
            for with_overlap in (True, False)
        }
    results = {}
    for (folder, name), (voxel, most_degrees, most_shift) in PROTOCOLS.items():
        outcomes, known = defaultdict(list), datasets.find_sets(scans / folder)[name]
        for pair in with_progress(scoring.sample_pairs(known, pairs), name):
            (source, mine), (target, theirs) = (described(path, voxel) for path in pair[:2])
            matched = o3d.utility.Vector2iVector(
                np.c_[np.arange(len(mine)), nearest_descriptors(mine, theirs)]
            )
            for method, run in methods.items():
                start = time.perf_counter()
                pose = run(source, target, matched, 2 * voxel)
                seconds = time.perf_counter() - start
                degrees, shift = rotation_error(pose, pair.truth), np.linalg.norm((pose - pair.truth)[:3, 3])
                right = degrees < most_degrees and shift < most_shift
                outcomes[method].append(scoring.Outcome(right, degrees, shift, seconds, None))
        results[name] = {method: scoring.summarise(own) for method, own in outcomes.items()}
    report.print_table(results)


if __name__ == "__main__":
    typer.run(main)
