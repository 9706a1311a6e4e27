"""Files as Open3D clouds, and Open3D's types as arrays."""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import open3d as o3d

from o3d_lepard.errors import CloudError
from o3d_lepard.files import read_scan
from o3d_lepard.files.columns import COLOURS, NORMALS, full_colour, stacked


class MeshVertices(o3d.geometry.PointCloud):
    """A cloud that remembers the faces between its points, so that `register` can use them."""

    triangles: np.ndarray
    vertex_count: int

    def __copy__(self) -> Self:
        copied = type(self)(o3d.utility.Vector3dVector())  # Open3D's other constructors refuse a subclass
        copied += self
        copied.triangles, copied.vertex_count = self.triangles.copy(), self.vertex_count
        return copied

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()


def read_cloud(path: str | os.PathLike[str]) -> o3d.geometry.PointCloud:
    """A scan or mesh file as an Open3D cloud. Raises `CloudError` if it cannot be read whole."""
    scan = read_scan(Path(path))
    points, columns = o3d.utility.Vector3dVector(scan.points), scan.columns
    if scan.triangles is None:
        cloud = o3d.geometry.PointCloud(points)
    else:
        cloud = MeshVertices(points)
        cloud.triangles, cloud.vertex_count = scan.triangles, len(points)
    if scan.has(NORMALS):
        cloud.normals = o3d.utility.Vector3dVector(stacked(columns, NORMALS))
    if scan.has(COLOURS):
        cloud.colors = o3d.utility.Vector3dVector(stacked(columns, COLOURS) / full_colour(columns))
    return cloud


def coordinates_and_triangles(cloud: Any) -> tuple[object, np.ndarray | None]:
    """Of any of Open3D's types. Others come back as they are."""
    match cloud:
        case MeshVertices() if len(cloud.points) == cloud.vertex_count:
            return np.asarray(cloud.points), cloud.triangles
        case o3d.t.geometry.PointCloud():
            return [] if cloud.is_empty() else cloud.point.positions.cpu().numpy(), None
        case o3d.t.geometry.TriangleMesh():
            return coordinates_and_triangles(cloud.to_legacy())
        case o3d.geometry.PointCloud():
            return np.asarray(cloud.points), None
        case o3d.geometry.TriangleMesh():
            triangles = np.asarray(cloud.triangles)
            if len(triangles) and not 0 <= triangles.min() <= triangles.max() < len(cloud.vertices):
                raise CloudError("its triangles name vertices that it does not have")
            return np.asarray(cloud.vertices), triangles if len(triangles) else None
        case o3d.core.Tensor():
            return cloud.cpu().numpy(), None
    return cloud, None
