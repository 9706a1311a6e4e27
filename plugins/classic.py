"""Open3D's FPFH, RANSAC and FGR as members of the registry."""

import numpy as np
import open3d as o3d
from open3d.pipelines import registration

from o3d_lepard.evaluation import peers
from o3d_lepard.matches import PointMatches
from o3d_lepard.nearest_descriptors import nearest_descriptors

_MOST_MATCHES = 20_000


def fpfh(source: np.ndarray, target: np.ndarray, voxel: float) -> tuple[np.ndarray, np.ndarray]:
    nearest = nearest_descriptors(_describe(source / voxel), _describe(target / voxel))
    return np.c_[np.arange(len(source)), nearest], np.ones(len(source))


def ransac(matches: PointMatches, distance: float) -> np.ndarray:
    checkers = peers.usual_checkers(distance)
    found = registration.registration_ransac_based_on_correspondence(
        *_ends(matches), distance, checkers=checkers
    )
    return found.transformation if found.fitness else np.empty((0, 4, 4))


def fgr(matches: PointMatches, distance: float) -> np.ndarray:
    # Its thresholds are shares of the clouds' radius, which makes it work in any unit.
    option = registration.FastGlobalRegistrationOption(decrease_mu=True)
    with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):
        return registration.registration_fgr_based_on_correspondence(*_ends(matches), option).transformation


def _describe(points: np.ndarray) -> np.ndarray:
    cloud = _cloud(points)
    cloud.estimate_normals(o3d.geometry.KDTreeSearchParamHybrid(2, 30))
    # FPFH depends on the normals' signs. Two scans mostly agree on which side faces their middle.
    cloud.orient_normals_towards_camera_location(points.mean(0))
    return peers.fpfh(cloud, 1.0).data.T.copy()


def _cloud(points: np.ndarray) -> o3d.geometry.PointCloud:
    return o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))


def _ends(matches: PointMatches) -> tuple[o3d.geometry.PointCloud, o3d.geometry.PointCloud, object]:
    source, target, _ = matches.best(_MOST_MATCHES)
    rows = np.arange(len(source), dtype=np.int32)
    return _cloud(source), _cloud(target), o3d.utility.Vector2iVector(np.c_[rows, rows])
