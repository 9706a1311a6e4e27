"""Lepard's graphs, from prepared clouds to matches."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.matches import LEPARD_INLIER, LEPARD_MATCHES, Look, PointMatches, Tensors
from o3d_lepard.parallel import both
from o3d_lepard.poses import move, rescale
from o3d_lepard.pyramid import build_pyramid
from o3d_lepard.runtime import Runtime
from o3d_lepard.surface import VoxelSizes, comparable, grid_rotation
from o3d_lepard.tiles import pair_voxels, tile_around, tiles

_MOST_TILED_MATCHES = 4 * LEPARD_MATCHES
_SIDES = "source", "target"


@dataclass(frozen=True)
class LepardMatcher:
    runtime: Runtime

    def voxels(self, source: PreparedCloud, target: PreparedCloud, share: float) -> VoxelSizes:
        budgets = self.runtime.model.card.architecture.budgets
        return pair_voxels(source.surface, target.surface, budgets, share)

    def look(self, source: PreparedCloud, target: PreparedCloud, share: float, grid: int) -> Look | None:
        """Coarse matches that rest on no pose. None if one cloud shrinks to a few points beside the other."""
        voxels = self.voxels(source, target, share)
        if not comparable([source.surface, target.surface], voxels):
            return None
        clouds = self.encode(source, target, voxels, grid)
        if min(cloud["coarse"].shape[1] for cloud in clouds) < 3:
            return None
        size = round(share**0.5 * self.runtime.model.card.architecture.budgets[-1])
        return Look(self._match_tiles(clouds, voxels, size), LEPARD_INLIER * voxels[-1], voxels, clouds)

    def look_elsewhere(self, look: Look, pose: np.ndarray) -> PointMatches | None:
        """Matches without the part of the larger cloud that the smaller one covers under `pose`."""
        source, target = (cloud["coarse"][0] for cloud in look.encodings)
        placed = move(source, rescale(pose, 1 / look.voxels[-1])), target
        part, whole = sorted(placed, key=len)
        (rest,) = np.nonzero(KDTree(part).query(whole)[0] > LEPARD_INLIER)
        if len(rest) < len(part) / 3:
            return None
        clouds = _coarse_rows(look.encodings, (np.s_[:], rest) if whole is target else (rest, np.s_[:]))
        return self._match_tiles(clouds, look.voxels, self.runtime.model.card.architecture.budgets[-1])

    def encode(
        self, source: PreparedCloud, target: PreparedCloud, voxels: VoxelSizes, grid: int
    ) -> tuple[Tensors, ...]:
        encode = partial(self.encode_one, voxels=voxels, grid=grid)
        return both(
            lambda: source.remember((self, voxels, grid), partial(encode, source)),
            lambda: target.remember((self, voxels, grid), partial(encode, target)),
            self.runtime.threads,
        )

    def rematch(self, look: Look, pose: np.ndarray) -> PointMatches:
        """Finer matches, with the source repositioned. They confirm `pose` whether or not it is right."""
        pose = rescale(pose, 1 / look.voxels[-1])
        source, target = look.encodings
        placed = move(source["coarse"][0], pose), target["coarse"][0]
        size = self.runtime.model.card.architecture.budgets[-1]
        clouds = _coarse_rows(look.encodings, (tile_around(*placed, size), tile_around(*placed[::-1], size)))
        found = self.runtime.run("match", by_side(clouds))
        inputs = by_side(clouds) | {f"{side}_coarse_features": found[f"{side}_context"] for side in _SIDES}
        found = self.runtime.run("rematch", inputs | {"pose": pose[None].astype(np.float32)})
        return located(found, clouds, "middle", look.voxels[-1])

    def _match_tiles(self, clouds: tuple[Tensors, ...], voxels: VoxelSizes, size: int) -> PointMatches:
        pieces = product(*(tiles(cloud["coarse"][0], size) for cloud in clouds))
        return _without_repeats([self._match(_coarse_rows(clouds, rows), voxels) for rows in pieces])

    def _match(self, clouds: tuple[Tensors, ...], voxels: VoxelSizes) -> PointMatches:
        found = self.runtime.run("match", by_side(clouds))
        return located(found, clouds, "coarse", voxels[-1]).best(LEPARD_MATCHES)

    def encode_one(self, cloud: PreparedCloud, voxels: VoxelSizes, grid: int) -> Tensors:
        pyramid = build_pyramid(cloud.surface.points, voxels, grid_rotation(grid))
        inputs = {name: array[None] for name, array in pyramid._asdict().items()}
        return inputs | self.runtime.run("encode", inputs)


def _coarse_rows(clouds: tuple[Tensors, ...], rows: tuple[np.ndarray | slice, ...]) -> tuple[Tensors, ...]:
    return tuple(
        cloud | {name: array[:, own] for name, array in cloud.items() if name.startswith("coarse")}
        for cloud, own in zip(clouds, rows, strict=True)
    )


def _without_repeats(by_tile: list[PointMatches]) -> PointMatches:
    """A match that several tiles have found counts once, at its highest confidence."""
    if len(by_tile) == 1:
        return by_tile[0]
    matches = PointMatches.joined(by_tile).best(None)
    first = np.unique(np.c_[matches.source, matches.target], axis=0, return_index=True)[1]
    return matches.rows(first).best(_MOST_TILED_MATCHES)


def by_side(clouds: tuple[Tensors, ...]) -> Tensors:
    sides = zip(_SIDES, clouds, strict=True)
    return {f"{side}_{name}": array for side, cloud in sides for name, array in cloud.items()}


def located(found: Tensors, clouds: tuple[Tensors, ...], level: str, unit: float) -> PointMatches:
    source, target = (cloud[level][0].astype(np.float64) * unit for cloud in clouds)
    confidence = found["confidence"][0].astype(np.float64)
    return PointMatches(source[found["source_index"][0]], target[found["target_index"][0]], confidence)
