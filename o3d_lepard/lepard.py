"""Lepard's graphs, from prepared clouds to matches."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.matches import LEPARD_MATCHES, Look, PointMatches, Tensors
from o3d_lepard.parallel import both
from o3d_lepard.poses import rescale
from o3d_lepard.pyramid import build_pyramid
from o3d_lepard.runtime import Runtime
from o3d_lepard.surface import VoxelSizes, comparable, grid_rotation, shared_voxels

_INLIER = 1.05  # in coarse voxels


@dataclass(frozen=True)
class LepardMatcher:
    runtime: Runtime

    def voxels(self, source: PreparedCloud, target: PreparedCloud, share: float) -> VoxelSizes:
        budgets = self.runtime.model.card.architecture.budgets
        return shared_voxels([source.surface, target.surface], budgets, share)

    def look(self, source: PreparedCloud, target: PreparedCloud, share: float, grid: int) -> Look | None:
        """Coarse matches that rest on no pose. None if one cloud shrinks to a few points beside the other."""
        voxels = self.voxels(source, target, share)
        if not comparable([source.surface, target.surface], voxels):
            return None
        encode = partial(self._encode, voxels=voxels, grid=grid)
        clouds = both(
            lambda: source.remember((self, voxels, grid), partial(encode, source)),
            lambda: target.remember((self, voxels, grid), partial(encode, target)),
            self.runtime.threads,
        )
        if min(cloud["coarse"].shape[1] for cloud in clouds) < 3:
            return None
        found = self.runtime.run("match", _by_side(clouds))
        in_context = (
            clouds[0] | {"coarse_features": found["source_context"]},
            clouds[1] | {"coarse_features": found["target_context"]},
        )
        matches = _located(found, clouds, "coarse", voxels).best(LEPARD_MATCHES)
        return Look(matches, _INLIER * voxels[-1], voxels, in_context)

    def rematch(self, look: Look, pose: np.ndarray) -> PointMatches:
        """Finer matches, with the source repositioned. They confirm `pose` whether or not it is right."""
        pose = rescale(pose, 1 / look.voxels[-1])[None].astype(np.float32)
        found = self.runtime.run("rematch", _by_side(look.encodings) | {"pose": pose})
        return _located(found, look.encodings, "middle", look.voxels)

    def _encode(self, cloud: PreparedCloud, voxels: VoxelSizes, grid: int) -> Tensors:
        pyramid = build_pyramid(cloud.surface.points, voxels, grid_rotation(grid))
        inputs = {name: array[None] for name, array in pyramid._asdict().items()}
        return inputs | self.runtime.run("encode", inputs)


def _by_side(clouds: tuple[Tensors, ...]) -> Tensors:
    sides = zip(("source", "target"), clouds, strict=True)
    return {f"{side}_{name}": array for side, cloud in sides for name, array in cloud.items()}


def _located(found: Tensors, clouds: tuple[Tensors, ...], level: str, voxels: VoxelSizes) -> PointMatches:
    source, target = (cloud[level][0].astype(np.float64) * voxels[-1] for cloud in clouds)
    confidence = found["confidence"][0].astype(np.float64)
    return PointMatches(source[found["source_index"][0]], target[found["target_index"][0]], confidence)
