"""A warp of all space, from poses at points on the source's surface."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.parallel import usable_cores
from o3d_lepard.points import finite_rows
from o3d_lepard.poses import move_each

_BLENDED = 3
_BLOCK = 1 << 16  # points at a time


class Warped(NamedTuple):
    points: np.ndarray
    normals: np.ndarray | None
    confidences: np.ndarray


class WarpField(NamedTuple):
    anchors: np.ndarray  # A x 3, about the source's centre
    poses: np.ndarray  # A x 3 x 4, between the two centres
    confidences: np.ndarray
    centres: np.ndarray  # the source's and the target's
    voxel: float

    def apply(self, points: np.ndarray, normals: np.ndarray | None = None) -> Warped:
        """Rows that are not finite stay as they are. Confidence fades away from the surface."""
        tree, table = KDTree(self.anchors), np.c_[self.poses.reshape(-1, 12), self.confidences]
        warped = Warped(points.copy(), None if normals is None else normals.copy(), np.zeros(len(points)))
        usable = finite_rows(points)
        for rows in np.array_split(usable, len(usable) // _BLOCK + 1):
            own = points[rows] - self.centres[0]
            gaps, nearest = tree.query(
                own, np.minimum(np.arange(1, _BLENDED + 2), tree.n), workers=usable_cores()
            )
            # A share falls to nothing as the next anchor takes its place, so the warp has no steps.
            closeness = self.voxel / (gaps + 1e-9 * self.voxel)
            shares = (closeness[:, :-1] - closeness[:, -1:]) / closeness[:, :1] + 1e-12
            blend = np.einsum("nk,nkc->nc", shares / shares.sum(1, keepdims=True), table[nearest[:, :-1]])
            poses = blend[:, :12].reshape(-1, 3, 4)
            warped.points[rows] = move_each(own, poses) + self.centres[1]
            warped.confidences[rows] = blend[:, 12] * closeness[:, 0].clip(max=1) ** 2
            if warped.normals is not None:
                given = warped.normals[rows]
                turned = np.matvec(poses[..., :3], given)
                lengths = np.linalg.norm([given, turned], axis=2, keepdims=True)
                warped.normals[rows] = turned * lengths[0] / lengths[1].clip(min=1e-300)
        return warped
