"""From a pair of scans to the network's input, prepared as in inference, and to padded batches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from o3d_lepard.lightning_modules.networks.geometry import squared_distances
from o3d_lepard.lightning_modules.scenes.pairs import ScanPair
from o3d_lepard.lightning_modules.shapes.regions import NO_REGION, mirrored_regions
from o3d_lepard.poses import make_pose, move, random_rotation, rescale
from o3d_lepard.pyramid import Pyramid, build_pyramid
from o3d_lepard.surface import Surface, grid_rotation, shared_voxels

# torch builds its CPU kernels anew for each shape, which costs more than running them, so shapes must recur.
_PADDING_STEPS = {"fine": 256, "middle": 96, "coarse": 24}

type Level = Literal["middle", "coarse"]


class Example(NamedTuple):
    source: Pyramid[np.ndarray]
    target: Pyramid[np.ndarray]
    pose: np.ndarray  # source into target, in coarse voxels
    voxel: float  # the coarse one, in the scene's unit
    frames: tuple[np.ndarray, ...]  # from each cloud, scaled to the scene's unit, into the scene
    middle_places: np.ndarray  # where the source's points belong among the target's
    coarse_places: np.ndarray
    regions: list[np.ndarray]  # of each cloud's coarse points

    def in_scene(self, *points: np.ndarray) -> list[np.ndarray]:
        """Source and target points where they were scanned."""
        return [move(own * self.voxel, frame) for own, frame in zip(points, self.frames, strict=True)]


class Batch(NamedTuple):
    source: Pyramid[Tensor]
    target: Pyramid[Tensor]
    pose: Tensor
    middle_places: Tensor
    coarse_places: Tensor
    coarse_valid: tuple[Tensor, Tensor]
    middle_valid: tuple[Tensor, Tensor]
    regions: list[Tensor]

    def mirrored(self) -> Batch:
        """Through the origin, which leaves rotations as they are."""
        source, target = (
            c._replace(fine=-c.fine, middle=-c.middle, coarse=-c.coarse) for c in (self.source, self.target)
        )
        pose = self.pose.clone()
        pose[:, :3, 3] *= -1
        return Batch(
            source,
            target,
            pose,
            -self.middle_places,
            -self.coarse_places,
            self.coarse_valid,
            self.middle_valid,
            [mirrored_regions(own) for own in self.regions],
        )


def make_example(rng: np.random.Generator, pair: ScanPair, budgets: Sequence[int], share: float) -> Example:
    """Turns each scan at random."""
    rotations = random_rotation(rng), random_rotation(rng)
    source, target = surfaces = [Surface(scan @ r.T) for scan, r in zip(pair[:2], rotations, strict=True)]
    voxels = shared_voxels(surfaces, budgets, share)
    rotation = rotations[1] @ rotations[0].T
    pose = rescale(make_pose(rotation, rotation @ source.centre - target.centre), 1 / voxels[-1])
    pyramids = [build_pyramid(surface.points, voxels, grid_rotation(0)) for surface in surfaces]
    frames = tuple(make_pose(r.T, s.centre @ r) for r, s in zip(rotations, surfaces, strict=True))

    @cache
    def tree(side: int) -> KDTree:
        return KDTree(pair[side], balanced_tree=False, compact_nodes=False)

    def scanned(side: int, points: np.ndarray) -> np.ndarray:
        return tree(side).query(move(points * voxels[-1], frames[side]))[1]

    places = np.r_[pyramids[0].middle, pyramids[0].coarse]
    if pair.moved is not None:
        places = move(pair.moved[scanned(0, places)], np.linalg.inv(frames[0])) / voxels[-1]
    middle, coarse = np.split(move(places, pose).astype(np.float32), [len(pyramids[0].middle)])
    regions = [np.full(own.coarse.shape, NO_REGION) for own in pyramids]
    if pair.regions:
        regions = [pair.regions[side][scanned(side, own.coarse)] for side, own in enumerate(pyramids)]
    pose = pose.astype(np.float32)
    return Example(pyramids[0], pyramids[1], pose, voxels[-1], frames, middle, coarse, regions)


def collate(examples: Sequence[Example]) -> Batch:
    sources, targets, poses, _, _, middle_places, coarse_places, regions = zip(*examples, strict=True)
    source, target = (
        Pyramid(*map(_padded, Pyramid._fields, zip(*clouds, strict=True))) for clouds in (sources, targets)
    )

    def valid(level: Level) -> tuple[Tensor, Tensor]:
        first, second = (
            _padded(level, [np.ones(len(getattr(cloud, level)), bool) for cloud in clouds])
            for clouds in (sources, targets)
        )
        return first, second

    places = _padded("middle", middle_places), _padded("coarse", coarse_places)
    pose, sides = torch.from_numpy(np.stack(poses)), zip(*regions, strict=True)
    padded = [_padded("coarse", own, NO_REGION) for own in sides]
    return Batch(source, target, pose, *places, valid("coarse"), valid("middle"), padded)


def true_gaps(batch: Batch, level: Level) -> Tensor:
    """Squared, in the level's voxels, with the source where it belongs. Padding is far from everything."""
    places, target = getattr(batch, f"{level}_places"), getattr(batch.target, level)
    source_valid, target_valid = getattr(batch, f"{level}_valid")
    voxel = batch.source.voxels[:, Pyramid._fields.index(level), None, None]
    places = torch.where(source_valid[..., None], places / voxel, 1e3)
    return squared_distances(places, torch.where(target_valid[..., None], target / voxel, -1e3))


def _padded(field: str, arrays: Sequence[np.ndarray], fill: int = 0) -> Tensor:
    step = _PADDING_STEPS.get(field.partition("_")[0], 1)
    length = -(-max(map(len, arrays)) // step) * step
    padded = np.full((len(arrays), length, *arrays[0].shape[1:]), fill, arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded)
