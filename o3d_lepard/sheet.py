"""An evenly thinned surface with normals, which points can be compared with."""

from functools import cached_property

import numpy as np
import small_gicp
from scipy.spatial import KDTree

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.surface import grid_rotation
from o3d_lepard.voxels import thin


class Sheet:
    def __init__(self, points: np.ndarray, spacing: float) -> None:
        rotation = grid_rotation(0)
        self.spacing = spacing
        self.points = thin(points @ rotation, spacing) @ rotation.T

    @classmethod
    def of(cls, cloud: PreparedCloud, spacing: float) -> Sheet:
        return cloud.remember(("sheet", spacing), lambda: cls(cloud.surface.points, spacing))

    @cached_property
    def normals(self) -> np.ndarray:
        """Of either sign."""
        cloud = small_gicp.PointCloud(self.points / self.spacing)
        small_gicp.estimate_normals(cloud, num_neighbors=10)
        return np.ascontiguousarray(cloud.normals()[:, :3])

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points, balanced_tree=False)

    def nearest(self, points: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which points are within reach; their offsets from their nearest points; the normals there."""
        nearest = self._tree.query(points, distance_upper_bound=reach)[1]
        (near,) = np.nonzero(nearest < len(self.points))
        nearest = nearest[near]
        return near, points[near] - self.points[nearest], self.normals[nearest]


def every_nth(points: np.ndarray, most: int) -> np.ndarray:
    """An even sample, since thinned points are sorted by cell."""
    return points[:: -(-len(points) // most)]
