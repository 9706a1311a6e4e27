"""Scores a merge on scans with known poses: each known pair by the global poses, and the trajectory."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from o3d_lepard.evaluation.known_pairs import KnownPair, load_pair, read_points
from o3d_lepard.evaluation.scoring import Protocol, is_right_pose
from o3d_lepard.files.folders import natural_order
from o3d_lepard.matches import BUDGETS
from o3d_lepard.points import finite_rows
from o3d_lepard.poses import best_pose, make_pose, move, random_rotation
from o3d_lepard.surface import Surface

# From scans to their poses in one frame.
type Merge = Callable[[list[np.ndarray]], Sequence[np.ndarray | None]]


def merge_tables(
    sets: Mapping[str, list[KnownPair]], merge: Merge, protocol: Protocol
) -> dict[str, dict[str, float]]:
    """By scene, which is a folder of scans, and then by measure. Scans are shuffled and posed at random."""
    scenes: dict[Path, dict[str, list[KnownPair]]] = defaultdict(lambda: defaultdict(list))
    for name, pairs in sets.items():
        for pair in pairs:
            scenes[pair.source.parent][name].append(pair)
    return {
        folder.resolve().name: _scene_table(folder, own, merge, protocol) for folder, own in scenes.items()
    }


def trajectory_error(found: Sequence[np.ndarray], true: Sequence[np.ndarray]) -> float:
    """The RMS distance between the scans' origins, after the best rigid fit."""
    own, other = (np.array(poses)[:, :3, 3] for poses in (found, true))
    return float(np.sqrt(np.square(move(own, best_pose(own, other)) - other).sum(1).mean()))


def _scene_table(
    folder: Path, sets: Mapping[str, list[KnownPair]], merge: Merge, protocol: Protocol
) -> dict[str, float]:
    every, rng = [pair for pairs in sets.values() for pair in pairs], np.random.default_rng(0)
    paths = {path for pair in every for path in pair[:2]}
    if every[0].information is not None:  # 3DMatch's lists leave some fragments out
        paths.update(folder.glob(f"*{every[0].source.suffix}"))
    order = rng.permutation(np.array(sorted(paths, key=natural_order))).tolist()
    scans = {path: (points := read_points(path)[0])[finite_rows(points)] for path in order}
    voxels = {path: Surface(points).voxel_for(BUDGETS[-1]) for path, points in scans.items()}
    starts = [make_pose(random_rotation(rng), rng.normal(0, own.std(0).max(), 3)) for own in scans.values()]
    scrambled = list(map(move, scans.values(), starts, strict=True))
    began = time.perf_counter()
    found = merge(scrambled)
    seconds = time.perf_counter() - began
    poses = {
        path: pose @ start for path, pose, start in zip(order, found, starts, strict=True) if pose is not None
    }

    def is_right(pair: KnownPair) -> bool:
        if not poses.keys() >= set(pair[:2]):
            return False
        pose, source = np.linalg.inv(poses[pair.target]) @ poses[pair.source], scans[pair.source]
        limits = protocol.max_degrees, protocol.max_shift or voxels[pair.source]
        truth = load_pair(pair).truth if pair.benchmark == "KITTI" else pair.truth
        return is_right_pose(pose, truth, pair.information, *limits, source.mean(0))

    table: dict[str, float] = {"Scans": len(order), "Placed": len(poses)}
    for name, pairs in sets.items():
        scored = [pair for pair in pairs if not pair.consecutive] or pairs
        table |= {
            f"{name}: pairs": len(scored),
            f"{name}: recall %": 100 * float(np.mean(list(map(is_right, scored)))),
        }
    true = _true_poses(every)
    if both := [path for path in true if path in poses]:
        error = trajectory_error([poses[path] for path in both], [true[path] for path in both])
        table["Trajectory error, 1/100 units"] = 100 * error
    return table | {"Seconds": seconds}


def _true_poses(pairs: list[KnownPair]) -> dict[Path, np.ndarray]:
    """Of the largest set of scans that the pairs connect."""
    onward = defaultdict(list)
    for source, target, truth, *_ in pairs:
        onward[target].append((source, truth))
        onward[source].append((target, np.linalg.inv(truth)))
    groups: list[dict[Path, np.ndarray]] = []
    for root in onward:
        if not any(root in group for group in groups):
            groups.append(poses := {root: np.eye(4)})
            for path in (reached := [root]):
                for other, pose in onward[path]:
                    if other not in poses:
                        poses[other] = poses[path] @ pose
                        reached.append(other)
    return max(groups, key=len)
