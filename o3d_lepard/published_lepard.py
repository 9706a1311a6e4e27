"""The published Lepard's graph as a matcher. Its weights know one scale, so the clouds are brought to it."""

from dataclasses import dataclass

import numpy as np

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.matches import BUDGETS, Look, PointMatches
from o3d_lepard.radius_pyramid import MATCHED_LEVEL, MOST_POINTS, build_radius_pyramid, select_matches
from o3d_lepard.runtime import Runtime
from o3d_lepard.surface import VoxelSizes, comparable, grid_rotation, shared_voxels
from o3d_lepard.voxels import thin

_USUAL_POINTS = 20_000
_UNITS = 1, 100, 1000  # metres, centimetres, millimetres
_FEWEST_POINTS = 4000
_MOST_LOOKS = 3  # each takes seconds


@dataclass(frozen=True)
class PublishedLepardMatcher:
    runtime: Runtime

    def voxels(self, source: PreparedCloud, target: PreparedCloud, share: float) -> VoxelSizes:
        return shared_voxels([source.surface, target.surface], BUDGETS, share)

    def look(self, source: PreparedCloud, target: PreparedCloud, share: float, grid: int) -> Look | None:
        """Always at full size. Later looks turn both clouds another way."""
        voxels, own_cell = self.voxels(source, target, 1.0), self.runtime.model.card.architecture.cell
        if grid >= _MOST_LOOKS or not comparable([source.surface, target.surface], voxels):
            return None
        cell = _cell(own_cell, source, target)
        to_own, rng = grid_rotation(grid) * own_cell / cell, np.random.default_rng(grid)
        clouds = (thin(own.sharpened(cell / 2).surface.points @ to_own, own_cell) for own in (source, target))
        *ends, confidence = self.match(*(rng.permutation(cloud)[:MOST_POINTS] for cloud in clouds))
        own, other = (points @ np.linalg.inv(to_own) for points in ends)
        return Look(PointMatches(own, other, confidence), cell * 2**MATCHED_LEVEL, voxels)

    def match(self, source: np.ndarray, target: np.ndarray) -> PointMatches:
        """As the authors do: for clouds in the model's unit, thinned to its cell."""
        settings = self.runtime.model.card.architecture
        pyramid = build_radius_pyramid(
            [source, target], settings.cell, settings.neighbour_limits, self.runtime.threads
        )
        confidence = self.runtime.run("match", pyramid.named())["confidence"]
        rows, columns = select_matches(confidence, settings.least_confidence, settings.mutual).T
        own, other = (pyramid.points[MATCHED_LEVEL][own].astype(np.float64) for own in pyramid.matched_rows)
        return PointMatches(own[rows], other[columns], confidence[rows, columns].astype(np.float64))


def _cell(own_cell: float, *clouds: PreparedCloud) -> float:
    """The model's own, if that suits the clouds in a usual unit. Else one that leaves the usual number."""
    for unit in _UNITS:
        if _FEWEST_POINTS < max(c.surface.count_at(own_cell * unit) for c in clouds) < 2 * MOST_POINTS:
            return own_cell * unit
    return (
        max(cloud.surface.voxel_for(_FEWEST_POINTS) for cloud in clouds)
        * (_FEWEST_POINTS / _USUAL_POINTS) ** 0.5
    )
