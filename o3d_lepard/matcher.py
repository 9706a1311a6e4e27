"""Lepard's graphs, from prepared clouds to matches and from matches to poses."""

import os
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.errors import InputError, ModelError
from o3d_lepard.model_file import SHIPPED_MODEL, ModelFile
from o3d_lepard.parallel import both
from o3d_lepard.poses import rescale
from o3d_lepard.pyramid import build_pyramid
from o3d_lepard.runtime import Device, Runtime
from o3d_lepard.surface import VoxelSizes, grid_rotation, shared_voxels

_LEAST_RADIUS = 0.4  # in coarse voxels

type Tensors = dict[str, np.ndarray]
type MatcherLike = str | os.PathLike[str] | LepardMatcher


class PointMatches(NamedTuple):
    """Places on the two surfaces, each relative to its own centre; the most confident first."""

    source: np.ndarray
    target: np.ndarray
    confidence: np.ndarray

    def best(self, count: int | None) -> PointMatches:
        order = np.argsort(-self.confidence, kind="stable")[:count]
        return PointMatches(*(field[order] for field in self))


@dataclass(frozen=True)
class Look:
    """One pass of the network over a pair, on one voxel grid."""

    voxels: VoxelSizes
    clouds: tuple[Tensors, Tensors]
    matches: PointMatches


class LepardMatcher:
    def __init__(
        self, path: Path = SHIPPED_MODEL, device: Device = "auto", threads: int | None = None
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise InputError(f"threads must be a positive whole number, not {threads!r}")
        self._runtime = Runtime(ModelFile.read(path), device, threads)
        self.card, self.device, self.threads = (
            self._runtime.model.card,
            self._runtime.device,
            self._runtime.threads,
        )

    def voxels(self, source: PreparedCloud, target: PreparedCloud, share: float) -> VoxelSizes:
        return shared_voxels([source.surface, target.surface], self.card.architecture.budgets, share)

    def look(self, source: PreparedCloud, target: PreparedCloud, share: float, grid: int) -> Look | None:
        """Coarse matches that rest on no pose. None if one cloud shrinks to a few points beside the other."""
        voxels = self.voxels(source, target, share)
        if min(source.surface.radius, target.surface.radius) < _LEAST_RADIUS * voxels[-1]:
            return None
        encode = partial(self._encode, voxels=voxels, grid=grid)
        clouds = both(
            lambda: source.remember((self, voxels, grid), partial(encode, source)),
            lambda: target.remember((self, voxels, grid), partial(encode, target)),
            self.threads,
        )
        if min(cloud["coarse"].shape[1] for cloud in clouds) < 3:
            return None
        found = self._runtime.run("match", _by_side(clouds))
        return Look(
            voxels,
            (
                clouds[0] | {"coarse_features": found["source_context"]},
                clouds[1] | {"coarse_features": found["target_context"]},
            ),
            _located(found, clouds, "coarse", voxels),
        )

    def rematch(self, look: Look, pose: np.ndarray) -> PointMatches:
        """Finer matches, with the source repositioned. They confirm `pose` whether or not it is right."""
        pose = rescale(pose, 1 / look.voxels[-1])[None].astype(np.float32)
        found = self._runtime.run("rematch", _by_side(look.clouds) | {"pose": pose})
        return _located(found, look.clouds, "middle", look.voxels)

    def propose(
        self, matches: PointMatches, tolerance: float, seeds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A pose for each seed match, and the poses' support."""
        arrays = {"source": matches.source / tolerance, "target": matches.target / tolerance}
        inputs = {name: array[None].astype(np.float32) for name, array in arrays.items()}
        weights = matches.confidence[None].astype(np.float32)
        found = self._runtime.run("estimate", inputs | {"weights": weights, "seeds": seeds})
        return rescale(found["poses"][0].astype(np.float64), tolerance), found["support"][0]

    def _encode(self, cloud: PreparedCloud, voxels: VoxelSizes, grid: int) -> Tensors:
        pyramid = build_pyramid(cloud.surface.points, voxels, grid_rotation(grid))
        inputs = {name: array[None] for name, array in pyramid._asdict().items()}
        return inputs | self._runtime.run("encode", inputs)


def _by_side(clouds: tuple[Tensors, Tensors]) -> Tensors:
    sides = zip(("source", "target"), clouds, strict=True)
    return {f"{side}_{name}": array for side, cloud in sides for name, array in cloud.items()}


def _located(found: Tensors, clouds: tuple[Tensors, Tensors], level: str, voxels: VoxelSizes) -> PointMatches:
    source, target = (cloud[level][0].astype(np.float64) * voxels[-1] for cloud in clouds)
    confidence = found["confidence"][0].astype(np.float64)
    return PointMatches(source[found["source_index"][0]], target[found["target_index"][0]], confidence)


def load_matcher(matcher: MatcherLike, device: Device, threads: int | None) -> LepardMatcher:
    """Loads a model once for all calls, and again when its file has changed."""
    if isinstance(matcher, LepardMatcher):
        return matcher
    if not isinstance(matcher, str | os.PathLike):
        raise ModelError(f"matcher must be 'lepard' or a model's path, not {matcher!r}")
    path = SHIPPED_MODEL if matcher == "lepard" else Path(matcher).absolute()
    return _load(path, path.stat().st_mtime_ns if path.is_file() else None, device, threads)


@lru_cache(maxsize=4)
def _load(path: Path, modified: int | None, device: Device, threads: int | None) -> LepardMatcher:
    return LepardMatcher(path, device, threads)
