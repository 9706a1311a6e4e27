"""Point-to-plane ICP, by small_gicp. It runs on one thread, where its sums have one order and repeat."""

from functools import cached_property

import numpy as np
import small_gicp
from scipy.spatial import KDTree

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.poses import rescale
from o3d_lepard.surface import grid_rotation
from o3d_lepard.voxels import thin

_FINAL_SPACING = 0.7  # of the fine voxel
_FINAL_POINTS = 2500


class Sheet:
    """A surface thinned to `spacing` and measured in that unit, as small_gicp's tolerances are absolute."""

    def __init__(self, points: np.ndarray, spacing: float) -> None:
        rotation = grid_rotation(0)
        self.spacing = spacing
        self.points = thin(points @ (rotation / spacing), 1.0) @ rotation.T

    @classmethod
    def of(cls, cloud: PreparedCloud, spacing: float) -> Sheet:
        return cloud.remember((cls, spacing), lambda: cls(cloud.surface.points, spacing))

    @cached_property
    def normals(self) -> np.ndarray:
        return self._planes[0].normals()[:, :3]

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.points, balanced_tree=False, compact_nodes=False)

    @cached_property
    def _planes(self) -> tuple[small_gicp.PointCloud, small_gicp.KdTree]:
        cloud = small_gicp.PointCloud(self.points)
        tree = small_gicp.KdTree(cloud)
        small_gicp.estimate_normals(cloud, tree, num_neighbors=10)
        return cloud, tree

    def attract(
        self, points: np.ndarray, pose: np.ndarray, reach: float, steps: int, precision: float
    ) -> np.ndarray:
        """Refines the pose of `points` on this sheet. All lengths are in the clouds' own unit."""
        cloud, tree = self._planes
        found = small_gicp.align(
            cloud,
            small_gicp.PointCloud(points / self.spacing),
            tree,
            rescale(pose, 1 / self.spacing),
            registration_type="PLANE_ICP",
            max_correspondence_distance=reach / self.spacing,
            max_iterations=steps,
            rotation_epsilon=precision / self.spacing / 20,  # a cloud's radius is some 20 spacings
            translation_epsilon=precision / self.spacing,
        ).T_target_source
        return rescale(found, self.spacing) if np.isfinite(found).all() else pose


def every_nth(points: np.ndarray, most: int) -> np.ndarray:
    """An even sample, since thinned points are sorted by cell."""
    return points[:: -(-len(points) // most)]


def default_distance(fine_voxel: float) -> float:
    return _FINAL_SPACING * fine_voxel


def refine_pose(
    source: PreparedCloud, target: PreparedCloud, pose: np.ndarray, fine_voxel: float, reach: float
) -> np.ndarray:
    """The final ICP, between the two centred surfaces."""
    sheet = Sheet.of(target, _FINAL_SPACING * fine_voxel)
    points = every_nth(source.surface.points, _FINAL_POINTS)
    return sheet.attract(points, pose, reach, steps=20, precision=0.003 * fine_voxel)
