"""From two prepared clouds to a pose for each point of the source's surface."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.deformable import nicp
from o3d_lepard.deformable.graph import build_graph
from o3d_lepard.deformable.matching import Matching, local_poses, match_both_ways
from o3d_lepard.lepard import LepardMatcher
from o3d_lepard.poses import best_pose, move, move_each, rescale
from o3d_lepard.refinement import default_distance, refine_pose
from o3d_lepard.sheet import Sheet
from o3d_lepard.surface import comparable, shared_voxels

_PULL = 0.32  # of a match of full weight

# Lengths in coarse voxels.
_NODE_CELL = 1.4
_RIGID_MISS = 1.0
_RIGID_MATCHES = 0.96  # the share of the warp's matches that one pose must explain
_RIGID_ROUGHNESS = 2.0  # and how much further than the warp it may leave the surfaces apart
_LEAST_ROUGHNESS = 0.02


class Fit(NamedTuple):
    """Between the centred clouds, in units of `voxel`."""

    source: Sheet
    target: Sheet
    poses: np.ndarray  # one for each of the source's points
    matching: Matching
    voxel: float
    is_rigid: bool = False

    @property
    def warped(self) -> np.ndarray:
        return move_each(self.source.points, self.poses)

    def misses(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """How far the warp leaves each match's two ends apart."""
        nearest = KDTree(self.source.points, balanced_tree=False).query(source)[1]
        return np.linalg.norm(move_each(source, self.poses[nearest]) - target, axis=1)


def fit_warp(lepard: LepardMatcher, source: PreparedCloud, target: PreparedCloud) -> Fit | None:
    """None if one cloud shrinks to a few points beside the other."""
    surfaces = [source.surface, target.surface]
    voxels = shared_voxels(surfaces, lepard.runtime.model.card.architecture.budgets, 1.0)
    matching = match_both_ways(lepard, source, target, voxels) if comparable(surfaces, voxels) else None
    if matching is None:
        return None
    own, other = (Sheet(surface.points / voxels[-1], voxels[0] / voxels[-1]) for surface in surfaces)
    graph = build_graph(own.points, own.spacing, _NODE_CELL)
    # A limb's matches may all be weak, and are still better than none.
    pulls = matching.last._replace(confidence=_PULL * np.cbrt(matching.last.confidence))
    start = local_poses(lepard.runtime, pulls, graph.nodes)[1]
    poses = nicp.blended_poses(graph, nicp.solve(graph, start, own, other, pulls))
    fit = Fit(own, other, poses, matching, voxels[-1])
    return _as_rigid(fit, source, target) or fit


def _as_rigid(fit: Fit, source: PreparedCloud, target: PreparedCloud) -> Fit | None:
    """One pose for all, if that explains the matches and the surfaces about as well."""
    matches = fit.matching.last
    weights = matches.confidence * (fit.misses(*matches[:2]) < _RIGID_MISS)
    if not weights.any():
        return None
    pose = best_pose(*matches[:2], weights)
    if np.average(matches.squared_misses(pose) < _RIGID_MISS**2, weights=weights) < _RIGID_MATCHES:
        return None
    fine = fit.source.spacing * fit.voxel
    pose = rescale(
        refine_pose(source, target, rescale(pose, fit.voxel), fine, default_distance(fine)), 1 / fit.voxel
    )
    rigid, bent = (_roughness(own, fit.target) for own in (move(fit.source.points, pose), fit.warped))
    if rigid > _RIGID_ROUGHNESS * bent + _LEAST_ROUGHNESS:
        return None
    return fit._replace(poses=np.broadcast_to(pose, fit.poses.shape), is_rigid=True)


def _roughness(points: np.ndarray, target: Sheet) -> float:
    """The height over the target that nine in ten of the points above it stay within."""
    _, offsets, normals = target.nearest(points, _RIGID_MISS)
    heights = np.abs(np.vecdot(offsets, normals))
    above = heights[np.vecdot(offsets, offsets) - heights**2 < (target.spacing / 2) ** 2]
    return float(np.quantile(above, 0.9)) if len(above) else np.inf
