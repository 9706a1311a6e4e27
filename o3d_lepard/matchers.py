"""Matchers: Lepard, or any function from two thinned clouds to matches."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from o3d_lepard import registry
from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.errors import InputError, PluginError
from o3d_lepard.lepard import LepardMatcher
from o3d_lepard.matches import BUDGETS, Look, PointMatches, checked_pairs
from o3d_lepard.model_file import LepardArchitecture
from o3d_lepard.published_lepard import PublishedLepardMatcher
from o3d_lepard.runtime import Device, load_runtime
from o3d_lepard.surface import VoxelSizes, comparable, grid_rotation, shared_voxels
from o3d_lepard.voxels import thin

_INLIER = 2.0  # in voxels of the clouds that a function gets

# From two clouds (N x 3 and M x 3) and their spacing, to K x 2 rows and K confidences from 0 to 1.
type MatchFunction = Callable[[np.ndarray, np.ndarray, float], tuple[ArrayLike, ArrayLike]]
type MatcherLike = str | os.PathLike[str] | MatchFunction
type Matcher = LepardMatcher | PublishedLepardMatcher | FunctionMatcher


@dataclass(frozen=True)
class FunctionMatcher:
    function: MatchFunction

    def voxels(self, source: PreparedCloud, target: PreparedCloud, share: float) -> VoxelSizes:
        return shared_voxels([source.surface, target.surface], BUDGETS, share)

    def look(self, source: PreparedCloud, target: PreparedCloud, share: float, grid: int) -> Look | None:
        voxels = self.voxels(source, target, share)
        if not comparable([source.surface, target.surface], voxels):
            return None
        own, other = (_thinned(cloud, voxels[0], grid) for cloud in (source, target))
        answer = self.function(own.copy(), other.copy(), voxels[0])
        try:
            given_pairs, given_confidences = answer
            pairs = checked_pairs(given_pairs, len(own), len(other))
            confidences = np.asarray(given_confidences, np.float64)
            if confidences.shape != (len(pairs),) or not ((confidences >= 0) & (confidences <= 1)).all():
                raise InputError("each needs one confidence, from 0 to 1")
        except (TypeError, ValueError) as error:
            raise PluginError(f"the matcher must return pairs of rows and confidences: {error}") from error
        return Look(
            PointMatches(own[pairs[:, 0]], other[pairs[:, 1]], confidences), _INLIER * voxels[0], voxels
        )


def load_matcher(matcher: MatcherLike, device: Device, threads: int | None) -> Matcher:
    found = registry.resolve("matcher", matcher)
    if callable(found):
        return FunctionMatcher(found)
    runtime = load_runtime(found, device, threads, "lepard")
    is_narrow = isinstance(runtime.model.card.architecture, LepardArchitecture)
    return LepardMatcher(runtime) if is_narrow else PublishedLepardMatcher(runtime)


def _thinned(cloud: PreparedCloud, voxel: float, grid: int) -> np.ndarray:
    rotation = grid_rotation(grid)
    return thin(cloud.surface.points @ rotation, voxel) @ rotation.T
