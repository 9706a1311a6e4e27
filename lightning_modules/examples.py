"""From a pair of scans to the network's input, prepared as in inference, and to padded batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from o3d_lepard.lightning_modules.scenes.pairs import ScanPair
from o3d_lepard.poses import make_pose, move, random_rotation, rescale
from o3d_lepard.pyramid import Pyramid, build_pyramid
from o3d_lepard.surface import Surface, grid_rotation, shared_voxels

# torch builds its CPU kernels anew for each shape, which costs more than running them, so shapes must recur.
_PADDING_STEPS = {"fine": 256, "middle": 96, "coarse": 24}


class Example(NamedTuple):
    source: Pyramid[np.ndarray]
    target: Pyramid[np.ndarray]
    pose: np.ndarray  # source into target, in coarse voxels
    voxel: float  # the coarse one, in the scene's unit
    frames: tuple[np.ndarray, ...]  # from each cloud, scaled to the scene's unit, into the scene

    def in_scene(self, *points: np.ndarray) -> list[np.ndarray]:
        """Source and target points where they were scanned."""
        return [move(own * self.voxel, frame) for own, frame in zip(points, self.frames, strict=True)]


class Batch(NamedTuple):
    source: Pyramid[Tensor]
    target: Pyramid[Tensor]
    pose: Tensor
    coarse_valid: tuple[Tensor, Tensor]
    middle_valid: tuple[Tensor, Tensor]

    def mirrored(self) -> Batch:
        """Through the origin, which leaves rotations as they are."""
        source, target = (
            c._replace(fine=-c.fine, middle=-c.middle, coarse=-c.coarse) for c in (self.source, self.target)
        )
        pose = self.pose.clone()
        pose[:, :3, 3] *= -1
        return self._replace(source=source, target=target, pose=pose)


def make_example(rng: np.random.Generator, pair: ScanPair, budgets: Sequence[int], share: float) -> Example:
    """Turns each scan at random."""
    rotations = random_rotation(rng), random_rotation(rng)
    source, target = surfaces = [Surface(scan @ r.T) for scan, r in zip(pair[:2], rotations, strict=True)]
    voxels = shared_voxels(surfaces, budgets, share)
    rotation = rotations[1] @ rotations[0].T
    pose = rescale(make_pose(rotation, rotation @ source.centre - target.centre), 1 / voxels[-1])
    return Example(
        build_pyramid(source.points, voxels, grid_rotation(0)),
        build_pyramid(target.points, voxels, grid_rotation(0)),
        pose.astype(np.float32),
        voxels[-1],
        tuple(make_pose(r.T, s.centre @ r) for r, s in zip(rotations, surfaces, strict=True)),
    )


def collate(examples: Sequence[Example]) -> Batch:
    sources, targets, poses, *_ = zip(*examples, strict=True)
    (source, source_valid), (target, target_valid) = _stack(sources), _stack(targets)
    return Batch(
        source,
        target,
        torch.from_numpy(np.stack(poses)),
        coarse_valid=(source_valid["coarse"], target_valid["coarse"]),
        middle_valid=(source_valid["middle"], target_valid["middle"]),
    )


def _stack(clouds: Sequence[Pyramid[np.ndarray]]) -> tuple[Pyramid[Tensor], dict[str, Tensor]]:
    """The padded clouds, and by level which points are real."""
    fields, valid = {}, {}
    for name, arrays in zip(Pyramid._fields, zip(*clouds, strict=True), strict=True):
        level, lengths = name.partition("_")[0], torch.tensor([len(array) for array in arrays])
        step = _PADDING_STEPS.get(level, 1)
        padded = np.zeros(
            (len(arrays), -(-int(lengths.max()) // step) * step, *arrays[0].shape[1:]), arrays[0].dtype
        )
        for row, array in zip(padded, arrays, strict=True):
            row[: len(array)] = array
        fields[name], valid[level] = (
            torch.from_numpy(padded),
            torch.arange(padded.shape[1]) < lengths[:, None],
        )
    return Pyramid(**fields), valid
