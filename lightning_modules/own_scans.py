"""A user's folder as an endless source of pairs: listed with poses, along a trajectory, or with no poses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import track
from scipy.spatial import KDTree

from o3d_lepard.errors import CloudError, InputError
from o3d_lepard.evaluation.datasets import all_sets
from o3d_lepard.evaluation.known_pairs import KnownPair, read_points
from o3d_lepard.files.folders import TRAJECTORY, scans_in
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.pairs import PairSource, ScanPair
from o3d_lepard.lightning_modules.scenes.views import pair_of_views
from o3d_lepard.points import finite_rows, sample_triangles
from o3d_lepard.pose_file import read_trajectory
from o3d_lepard.poses import centred, move
from o3d_lepard.surface import Surface

_MOST_POINTS = 80_000
_FEWEST_POINTS = 800
_LEAST_OVERLAP = 0.05
_HELD_OUT = 0.15  # of the scans
_MOST_PARTNERS = 12  # along a trajectory
_MOST_NAMED = 5


class _Scan(NamedTuple):
    points: np.ndarray  # centred
    surface: Surface
    is_mesh: bool


@dataclass(frozen=True)
class Pool:
    """Pairs with poses, or else scans to make pairs from."""

    pairs: Sequence[KnownPair] = ()
    scans: Sequence[Path] = ()

    def __call__(self, rng: np.random.Generator) -> Iterator[ScanPair]:
        """Without end, and each once before any comes again."""
        while True:
            for index in rng.permutation(len(self.pairs or self.scans)):
                if self.pairs:
                    yield _aligned(self.pairs[index], swap=rng.random() < 0.5)
                else:
                    points, surface, is_mesh = _load(self.scans[index])
                    yield from filter(None, [pair_of_views(Dice(rng), points, surface.radius, is_mesh)])


class OwnScans(NamedTuple):
    training: PairSource
    held_out: PairSource
    summary: str


def open_folder(folder: Path) -> OwnScans:
    """Reads and checks everything, and keeps some scans apart."""
    loose = scans_in(folder)
    pairs = [pair for own in all_sets(folder).values() for pair in own]
    if any(pair.source.suffix == ".npz" for pair in pairs):
        raise InputError(f"{folder} holds deforming scans; train the recipe deformable on them")
    trajectories = sorted(path for path in folder.iterdir() if TRAJECTORY.fullmatch(path.name))
    scans = list(dict.fromkeys(path for pair in pairs for path in pair[:2])) or loose
    if len(scans) < 2:
        raise InputError(
            f"training needs two scans or more, to keep some apart, and {folder} has {len(scans)}"
        )
    for path in track(scans, "Reading", transient=True):
        _load(path)
    if pairs:
        _check_pairs(pairs)
    elif len(trajectories) > 1:
        raise InputError(
            f"{folder} has several trajectories: {', '.join(path.name for path in trajectories)}"
        )
    elif trajectories:
        pairs = _pairs_along(trajectories[0], scans)
    return _split(pairs, scans)


@lru_cache(maxsize=256)
def _load(path: Path) -> _Scan:
    points, triangles = read_points(path)
    try:
        points = points if triangles is None else sample_triangles(points[triangles])
        points = points[np.random.default_rng(0).permutation(finite_rows(points))[:_MOST_POINTS]]
        if len(points := np.unique(points, axis=0)) < _FEWEST_POINTS:
            raise CloudError(f"it has {len(points)} distinct points, and needs {_FEWEST_POINTS}")
    except CloudError as error:
        raise CloudError(f"cannot train on {path}: {error}") from None
    surface = Surface(points)
    return _Scan(np.float32(points - surface.centre), surface, triangles is not None)  # type: ignore[arg-type]


def _aligned(pair: KnownPair, swap: bool) -> ScanPair:
    source, target = _load(pair.source), _load(pair.target)
    pose = centred(pair.truth, source.surface.centre, target.surface.centre)
    scans = [move(source.points, pose), target.points.astype(np.float64)][:: -1 if swap else 1]
    return ScanPair(scans[0], scans[1], np.nan)


def _overlap(source: Path, target: Path, pose: np.ndarray) -> float:
    """The share of the smaller scan that lies on the other."""
    own, other = _load(source).surface, _load(target).surface
    pose = centred(pose, own.centre, other.centre)
    if own.voxel_for(1000) > other.voxel_for(1000):
        own, other, pose = other, own, np.linalg.inv(pose)
    probes, reach = move(own.points[:: len(own.points) // 300 + 1], pose), other.voxel_for(3000)
    gaps = KDTree(other.points, balanced_tree=False).query(probes, distance_upper_bound=reach)[0]
    return float(np.isfinite(gaps).mean())


def _check_pairs(pairs: list[KnownPair]) -> None:
    faults = []
    for source, target, truth, *_ in track(pairs, "Checking", transient=True):
        given, inverse = (_overlap(source, target, pose) for pose in (truth, np.linalg.inv(truth)))
        if inverse > 2.5 * given + 0.1:
            fault = f"overlap by {given:.0%}, but by {inverse:.0%} with the pose the other way round"
            faults.append(f"{source.name} and {target.name} {fault}; it must move the source into the target")
        elif given < _LEAST_OVERLAP / 2:
            faults.append(f"{source.name} and {target.name} have no overlap under their pose")
    if faults:
        named = "".join(f"\n  {fault}" for fault in faults[:_MOST_NAMED])
        raise InputError(f"{len(faults)} of the {len(pairs)} pairs cannot be right:{named}")


def _pairs_along(trajectory: Path, scans: list[Path]) -> list[KnownPair]:
    poses = np.array([*read_trajectory(trajectory).values()])
    if len(poses) != len(scans):
        raise InputError(f"{trajectory} has {len(poses)} poses, and its folder has {len(scans)} scans")

    def overlap(a: int, b: int, poses: np.ndarray = poses) -> float:
        return _overlap(scans[a], scans[b], np.linalg.inv(poses[b]) @ poses[a])

    steps = list(pairwise(range(len(scans))))[:: len(scans) // 50 + 1]
    given, inverse = (
        np.mean([overlap(a, b, own) for a, b in steps]) for own in (poses, np.linalg.inv(poses))
    )
    if inverse > 1.2 * given + 0.02:
        raise InputError(
            f"neighbouring scans overlap by {given:.0%}, but by {inverse:.0%} with the poses in "
            f"{trajectory} the other way round; each must move its scan into the common frame"
        )
    surfaces = [_load(path).surface for path in scans]
    centres = np.array([move(own.centre[None], pose)[0] for own, pose in zip(surfaces, poses, strict=True)])
    around = KDTree(centres).query_ball_point(centres, [3 * own.radius for own in surfaces])
    rng = np.random.default_rng(0)
    tried = {
        (min(a, b), max(a, b))
        for a, near in enumerate(around)
        for b in rng.permutation(near)[:_MOST_PARTNERS]
        if a != b
    }
    pairs = [
        KnownPair(scans[a], scans[b], np.linalg.inv(poses[b]) @ poses[a])
        for a, b in track(sorted(tried), "Pairing", transient=True)
        if overlap(a, b) > 3 * _LEAST_OVERLAP
    ]
    if not pairs:
        raise InputError(
            f"no two scans overlap under the poses in {trajectory}; are they in the files' order?"
        )
    return pairs


def _split(pairs: list[KnownPair], scans: list[Path]) -> OwnScans:
    """The last scans are kept apart: along a path, they share the least with the others."""
    apart = set(scans[-max(1, round(_HELD_OUT * len(scans))) :])
    kept = f"{len(scans)} scans, of which {len(apart)} kept apart"
    if not pairs:
        pools = (Pool(scans=[path for path in scans if (path in apart) == held]) for held in (False, True))
        return OwnScans(next(pools), next(pools), f"{kept}. They have no poses, so pairs are cut from each.")
    touched = [len(apart & {pair.source, pair.target}) for pair in pairs]
    training, one, both = (
        [pair for pair, own in zip(pairs, touched, strict=True) if own == n] for n in range(3)
    )
    held_out = both if len(both) >= 10 else both + one
    if not training or not held_out:
        raise InputError(f"{len(pairs)} pairs among {len(scans)} scans are too few to keep some apart")
    summary = f"{kept}: {len(training)} pairs to learn from, and {len(held_out)} to test on."
    return OwnScans(Pool(training), Pool(held_out), summary)
