"""Recall on pairs that are unlike the benchmark's, made from real scans. Each is run in both orders."""

import time
from collections import defaultdict
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import open3d as o3d
import typer
from scipy.spatial import KDTree

import o3d_lepard
from o3d_lepard.evaluation.datasets import find_sets
from o3d_lepard.files import read_scan
from o3d_lepard.poses import make_pose, move, random_rotation, rms_gap
from o3d_lepard.voxels import thin

ROOM_LIMIT, STREET_LIMIT, DRAGON_LIMIT = 0.2, 0.6, 0.005


class Case(NamedTuple):
    """Both lie in one frame. A pose is right if it moves `overlap` by less than `limit` (RMS)."""

    first: np.ndarray
    second: np.ndarray | o3d.geometry.TriangleMesh
    overlap: np.ndarray
    limit: float


@cache
def points(path):
    return read_scan(path).points


def aligned(pair, limit):
    source, target = move(points(pair.source), pair.truth), points(pair.target)
    overlap = source[KDTree(target).query(source, distance_upper_bound=limit / 2)[0] < limit]
    return Case(source, target, overlap, limit)


def in_one_frame(pairs):
    """The scans that chains of known poses connect to the best connected one."""
    links = defaultdict(list)
    for source, target, truth, *_ in pairs:
        links[target].append((source, truth))
        links[source].append((target, np.linalg.inv(truth)))
    queue = [max(links, key=lambda path: len(links[path]))]
    poses = {queue[0]: np.eye(4)}
    for known in queue:
        for other, pose in links[known]:
            if other not in poses:
                poses[other] = poses[known] @ pose
                queue.append(other)
    return [move(points(path), pose) for path, pose in poses.items()]


def area(cloud, cell):
    return len(thin(cloud, cell))


class Cases:
    def __init__(self, scans):
        self.rng = np.random.default_rng(0)
        self.rooms = find_sets(scans / "3dmatch")["3DMatch"]
        self.streets, self.dragons = (find_sets(scans / name)[name] for name in ("kitti", "dragon"))

    def shuffled(self, pairs):
        return (pairs[index] for index in cycle(self.rng.permutation(len(pairs))))

    def scan_in_map(self):
        """The map is fused from the scene's other scans, and from other scenes up to 20 times the area."""
        scenes = {pair.source.parent: [] for pair in self.rooms}
        for pair in self.rooms:
            scenes[pair.source.parent].append(pair)
        scenes = [in_one_frame(pairs) for pairs in scenes.values()]
        maps = [thin(np.concatenate(scans), 0.03) for scans in scenes]
        for index in cycle(range(len(scenes))):
            others = list(scenes[index])
            part = others.pop(self.rng.integers(len(others)))
            whole = thin(np.concatenate(others), 0.03)
            for step, neighbour in enumerate(maps[index + 1 :] + maps[:index], 1):
                if area(whole, 0.2) + area(neighbour, 0.2) <= 20 * area(part, 0.2):
                    whole = np.r_[whole, neighbour + np.array([8 * (step % 2), 0, 8 * (step // 2)])]
            yield Case(part, whole, part, ROOM_LIMIT)

    def object_in_scene(self):
        """One scan of the dragon stands in a room of 8 to 20 times its area, and another is looked for."""
        for dragon, room in zip(self.shuffled(self.dragons), self.shuffled(self.rooms), strict=False):
            part, placed, overlap, _ = aligned(dragon, DRAGON_LIMIT)
            scene = points(room.source)
            scale = 0.1 / 0.01 * (area(scene, 0.1) / area(part, 0.01) / self.rng.uniform(8, 19)) ** 0.5
            spot = scene[self.rng.integers(len(scene))]
            spot = spot * (1 - 0.1 * scale / np.linalg.norm(spot))  # towards the camera
            part, overlap, placed = (scale * (own - placed.mean(0)) + spot for own in (part, overlap, placed))
            yield Case(part, np.r_[scene, thin(placed, 0.015)], overlap, scale * DRAGON_LIMIT)

    def mesh(self):
        """A mesh of 3,000 triangles, from every other scan of the dragon, against the rest."""
        scans = in_one_frame(self.dragons)
        fused = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(thin(np.concatenate(scans[::2]), 0.002)))
        mesh = o3d.geometry.TriangleMesh.create_from_point_cloud_alpha_shape(fused, 0.004)
        mesh = mesh.simplify_quadric_decimation(3000)
        return (Case(scan, mesh, scan, DRAGON_LIMIT) for scan in cycle(scans[1::2]))

    def thousand_points(self):
        for pair in self.shuffled(self.rooms):
            case = aligned(pair, ROOM_LIMIT)
            yield case._replace(first=self.rng.choice(case.first, 1000, replace=False))

    def sixteen_rings(self):
        for pair in self.shuffled(self.streets):
            case = aligned(pair, STREET_LIMIT)
            elevations = np.degrees(np.arcsin(case.second[:, 2] / np.linalg.norm(case.second, axis=1)))
            yield case._replace(second=case.second[(elevations + 24.9) / 26.9 * 64 % 4 < 1])

    def strays(self):
        """Spread over 3 to 100 times the scan's size."""

        def with_strays(scan):
            reach = np.ptp(scan, axis=0).max() / 2 * np.exp(self.rng.uniform(np.log(3), np.log(100)))
            return np.r_[scan, scan.mean(0) + self.rng.uniform(-reach, reach, (len(scan) // 19, 3))]

        return self.altered(with_strays)

    def zero_rows(self):
        return self.altered(lambda scan: self.rng.permutation(np.r_[scan, np.zeros((30_000, 3))]))

    def tripod(self):
        """Drawn anew, so that the density falls a thousandfold from the nearest point to the farthest."""

        def from_tripod(scan):
            ranges = np.linalg.norm(scan - self.rng.normal(scan[self.rng.integers(len(scan))], 0.3), axis=1)
            ranges = ranges.clip(min=0.2)
            density = ranges ** (-np.log(1000) / np.log(ranges.max() / ranges.min()))
            return self.rng.normal(self.rng.choice(scan, 300_000, p=density / density.sum()), 0.005)

        return self.altered(from_tripod)

    def altered(self, change):
        for pair in self.shuffled(self.rooms):
            case = aligned(pair, ROOM_LIMIT)
            yield case._replace(first=change(case.first), second=change(case.second))


KINDS = [
    Cases.scan_in_map,
    Cases.object_in_scene,
    Cases.mesh,
    Cases.thousand_points,
    Cases.sixteen_rings,
    Cases.strays,
    Cases.zero_rows,
    Cases.tripod,
]


def run(case, rng):
    """For each order: whether the pose is right, whether it is trusted, and the time."""
    scramble = make_pose(random_rotation(rng), rng.normal(0, 10 * case.limit, 3))
    clouds = move(case.first, scramble), case.second
    for step in (1, -1):
        start = time.perf_counter()
        result = o3d_lepard.register(*clouds[::step])
        seconds, pose = time.perf_counter() - start, np.linalg.matrix_power(result.transformation, step)
        yield rms_gap(case.overlap, pose @ scramble, np.eye(4)) < case.limit, result.trusted, seconds


def main(scans: Path, pairs: int = 40, only: list[str] | None = None):
    """SCANS holds 3dmatch/, kitti/ and dragon/."""
    print("| Kind | Recall | In the other order | Trusted: right, wrong | Median, s |\n" + "|---" * 5 + "|")
    for kind in (kind for kind in KINDS if not only or kind.__name__ in only):
        cases = Cases(scans)
        right, trusted, seconds = np.array(
            [list(run(case, cases.rng)) for case in islice(kind(cases), pairs)]
        ).T
        name, counts = kind.__name__.replace("_", " "), (np.sum(trusted * own) for own in (right, 1 - right))
        recalls = " | ".join(f"{own.mean():.0%}" for own in right)
        print(f"| {name} | {recalls} | {', '.join(f'{n:.0f}' for n in counts)} | {np.median(seconds):.2f} |")


if __name__ == "__main__":
    typer.run(main)
