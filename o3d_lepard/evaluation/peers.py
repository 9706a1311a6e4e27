"""What an Open3D user would run instead: its global registration tutorial, then ICP."""

from collections.abc import Sequence

import numpy as np
import open3d as o3d
from open3d.pipelines import registration


def open3d_ransac(source: np.ndarray, target: np.ndarray, voxel: float) -> np.ndarray:
    clouds = with_normals(source, voxel), with_normals(target, voxel)
    return ransac_and_icp(clouds, [fpfh(cloud, voxel) for cloud in clouds], voxel)


def ransac_and_icp(
    clouds: tuple[o3d.geometry.PointCloud, o3d.geometry.PointCloud],
    features: Sequence[registration.Feature],
    voxel: float,
) -> np.ndarray:
    found = registration.registration_ransac_based_on_feature_matching(
        *clouds,
        *features,
        mutual_filter=True,
        max_correspondence_distance=1.5 * voxel,
        checkers=usual_checkers(1.5 * voxel),
        criteria=registration.RANSACConvergenceCriteria(100_000, 0.999),
    )
    return open3d_icp(*clouds, found.transformation, voxel)


def fpfh(cloud: o3d.geometry.PointCloud, voxel: float) -> registration.Feature:
    return registration.compute_fpfh_feature(cloud, o3d.geometry.KDTreeSearchParamHybrid(5 * voxel, 100))


def usual_checkers(distance: float) -> list[registration.CorrespondenceChecker]:
    return [
        registration.CorrespondenceCheckerBasedOnEdgeLength(0.9),
        registration.CorrespondenceCheckerBasedOnDistance(distance),
    ]


def thinned(points: np.ndarray, voxel: float) -> o3d.geometry.PointCloud:
    return o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points)).voxel_down_sample(voxel)


def with_normals(points: np.ndarray, voxel: float) -> o3d.geometry.PointCloud:
    cloud = thinned(points, voxel)
    cloud.estimate_normals(o3d.geometry.KDTreeSearchParamHybrid(2 * voxel, 30))
    return cloud


def open3d_icp(
    source: o3d.geometry.PointCloud, target: o3d.geometry.PointCloud, pose: np.ndarray, voxel: float
) -> np.ndarray:
    to_planes = registration.TransformationEstimationPointToPlane()
    return np.array(registration.registration_icp(source, target, voxel, pose, to_planes).transformation)
