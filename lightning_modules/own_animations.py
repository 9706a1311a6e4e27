"""A user's animated meshes, or pairs with a true flow, as an endless source of pairs that bend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import track

from o3d_lepard.atomic import replacing
from o3d_lepard.errors import InputError
from o3d_lepard.evaluation.datasets import all_sets
from o3d_lepard.evaluation.known_pairs import KnownPair, load_pair
from o3d_lepard.files import read_scan
from o3d_lepard.files.folders import natural_order
from o3d_lepard.lightning_modules.own_scans import OwnScans
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.pairs import ScanPair
from o3d_lepard.lightning_modules.shapes.animations import Animation
from o3d_lepard.lightning_modules.shapes.renders import rendered_pairs

_MESHES = ".ply", ".obj", ".off", ".glb", ".gltf", ".stl"
_HELD_OUT = 0.15
_FEWEST_FRAMES = 4  # two to learn from, and two to test on
_FRAMES_AT_ONCE = 6
_MOST_BARREN = 50  # draws in a row that give no pair
_MOST_STRETCH = 0.5  # of the median edge, in the logarithm
_BODY_LENGTH = 1.8  # metres, which 4DMatch's thresholds assume


@dataclass(frozen=True)
class MovingPool:
    """Animations, each as the files of its frames; or else ready pairs."""

    animations: Sequence[Sequence[Path]] = ()
    pairs: Sequence[KnownPair] = ()

    def __call__(self, rng: np.random.Generator) -> Iterator[ScanPair]:
        barren = 0
        while self.pairs:
            pair = load_pair(Dice(rng).pick(self.pairs))
            yield ScanPair(pair.source, pair.target, np.nan, pair.true_places())
        while barren < _MOST_BARREN:
            frames = Dice(rng).pick(self.animations)
            chosen = [frames[index] for index in rng.permutation(len(frames))[:_FRAMES_AT_ONCE]]
            found = list(rendered_pairs(Dice(rng), _animation(chosen)))
            barren = 0 if found else barren + 1
            yield from found
        raise InputError(f"a depth camera sees too little of the meshes in {frames[0].parent}")


def open_animations(folder: Path) -> OwnScans:
    """Reads and checks everything. Keeps the last animations apart, or the last frames if there are few."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    if pairs := [pair for own in all_sets(folder).values() for pair in own if pair.benchmark == "4DMatch"]:
        if len(pairs) < 2:
            raise InputError(f"training needs two pairs or more, to keep some apart, and {folder} has one")
        apart = max(1, round(_HELD_OUT * len(pairs)))
        summary = f"{len(pairs)} pairs with a true flow, of which {apart} kept apart."
        return OwnScans(MovingPool(pairs=pairs[:-apart]), MovingPool(pairs=pairs[-apart:]), summary)
    animations = _checked_animations(folder)
    if apart := int(_HELD_OUT * len(animations)):
        summary = f"{len(animations)} animations, of which {apart} kept apart."
        return OwnScans(MovingPool(animations[:-apart]), MovingPool(animations[-apart:]), summary)
    cuts = [(own, -max(2, round(_HELD_OUT * len(own)))) for own in animations]
    summary = f"{sum(map(len, animations))} frames, of which {-sum(cut for _, cut in cuts)} kept apart."
    return OwnScans(
        MovingPool([own[:cut] for own, cut in cuts]), MovingPool([own[cut:] for own, cut in cuts]), summary
    )


def write_pairs(meshes: Path, output: Path, count: int) -> None:
    """With 4DMatch's keys, in a new folder."""
    if output.exists():
        raise InputError(f"cannot write {output}: it exists already")
    pairs = MovingPool(_checked_animations(meshes))(np.random.default_rng(0))
    with replacing(output) as draft:
        (draft / "pairs").mkdir(parents=True)
        for index, (source, target, overlap, moved, _) in zip(
            track(range(count), "Rendering"), pairs, strict=False
        ):
            assert moved is not None
            arrays: dict[str, Any] = {"s_pc": source, "t_pc": target, "s2t_flow": moved - source}
            np.savez(
                draft / "pairs" / f"{index:06}.npz",
                rot=np.eye(3),
                trans=np.zeros((3, 1)),
                overlap=overlap,
                **arrays,
            )


def _checked_animations(folder: Path) -> list[list[Path]]:
    """The folder's own frames, and those of each folder in it."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    animations = []
    for place in [folder, *sorted(filter(Path.is_dir, folder.iterdir()), key=natural_order)]:
        files = (p for p in place.iterdir() if p.suffix.lower() in _MESHES and not p.name.startswith("."))
        if frames := sorted(files, key=natural_order):
            if len(frames) < _FEWEST_FRAMES:
                raise InputError(f"an animation needs {_FEWEST_FRAMES} frames, and {place} has {len(frames)}")
            for frame in track(frames[1:], "Reading", transient=True):
                _check_same_mesh(frames[0], frame)
            animations.append(frames)
    if not animations:
        raise InputError(f"{folder} holds no animation: one mesh file ({' '.join(_MESHES)}) for each frame")
    return animations


def _check_same_mesh(first: Path, other: Path) -> None:
    (vertices, triangles), (moved, own) = _frame(first), _frame(other)
    if vertices.shape != moved.shape or not np.array_equal(triangles, own):
        raise InputError(f"{first} and {other} differ in their faces; all frames need the same vertex order")
    before, after = (
        np.linalg.norm(v[triangles[:, 0]] - v[triangles[:, 1]], axis=1).mean() for v in (vertices, moved)
    )
    if not abs(np.log(after / before)) < _MOST_STRETCH:
        raise InputError(f"{other} is {after / before:.3g} times the size of {first}; are they in one unit?")


def _animation(frames: Sequence[Path]) -> Animation:
    vertices = np.array([_frame(path)[0] for path in frames])
    return Animation(vertices * _BODY_LENGTH / np.ptp(vertices, axis=1).max(1).mean(), _frame(frames[0])[1])


def _frame(path: Path) -> tuple[np.ndarray, np.ndarray]:
    return _read_frame(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=256)
def _read_frame(path: Path, modified: int) -> tuple[np.ndarray, np.ndarray]:
    scan = read_scan(path)
    if (
        scan.triangles is None
        or not np.isfinite(points := scan.points).all()
        or not np.ptp(points, axis=0).any()
    ):
        raise InputError(
            f"{path} is no frame of an animation: it needs faces, and finite vertices that differ"
        )
    return points - points.mean(0), scan.triangles
