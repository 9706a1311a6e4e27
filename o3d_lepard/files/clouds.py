"""Files as Open3D clouds. The rest of this package works without Open3D, as training must."""

import os
from pathlib import Path

import numpy as np
import open3d as o3d

from o3d_lepard.files import read_scan
from o3d_lepard.files.columns import COLOURS, NORMALS, full_colour, stacked


class MeshVertices(o3d.geometry.PointCloud):
    """A cloud that remembers the faces between its points, so that `register` can use them."""

    triangles: np.ndarray
    vertex_count: int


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
