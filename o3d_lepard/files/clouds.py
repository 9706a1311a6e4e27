"""Files as Open3D clouds, and Open3D's types as arrays."""

import os
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import open3d as o3d

from o3d_lepard.errors import CloudError
from o3d_lepard.files import read_scan
from o3d_lepard.files.columns import COLOURS, NORMALS, full_colour, stacked

# The vertex count and the faces of each cloud that was read from a mesh. A subclass could hold them, but
# Open3D's methods fail on one.
_MESHES: WeakKeyDictionary[o3d.geometry.PointCloud, tuple[int, np.ndarray]] = WeakKeyDictionary()


def read_cloud(path: str | os.PathLike[str]) -> o3d.geometry.PointCloud:
    """A scan or mesh file as an Open3D cloud. Raises `CloudError` if it cannot be read whole."""
    scan = read_scan(Path(path))
    cloud, columns = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(scan.points)), scan.columns
    if scan.triangles is not None:
        _MESHES[cloud] = len(cloud.points), scan.triangles
    if scan.has(NORMALS):
        cloud.normals = o3d.utility.Vector3dVector(stacked(columns, NORMALS))
    if scan.has(COLOURS):
        cloud.colors = o3d.utility.Vector3dVector(stacked(columns, COLOURS) / full_colour(columns))
    return cloud


def coordinates_and_triangles(cloud: Any) -> tuple[object, np.ndarray | None]:
    """Of any of Open3D's types. Others come back as they are."""
    match cloud:
        case o3d.t.geometry.PointCloud():
            return [] if cloud.is_empty() else cloud.point.positions.cpu().numpy(), None
        case o3d.t.geometry.TriangleMesh():
            return coordinates_and_triangles(cloud.to_legacy())
        case o3d.geometry.PointCloud():
            count, faces = _MESHES.get(cloud, (0, None))
            return np.asarray(cloud.points), faces if count == len(cloud.points) else None
        case o3d.geometry.TriangleMesh():
            triangles = np.asarray(cloud.triangles)
            if len(triangles) and not 0 <= triangles.min() <= triangles.max() < len(cloud.vertices):
                raise CloudError("its triangles name vertices that it does not have")
            return np.asarray(cloud.vertices), triangles if len(triangles) else None
        case o3d.core.Tensor():
            return cloud.cpu().numpy(), None
    return cloud, None
