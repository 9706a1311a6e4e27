"""The torch forms of thinning, neighbours, ICP and contact, against the libraries'."""

import numpy as np
import open3d as o3d
import pytest
import torch
from helpers import cloud, gap
from numpy.testing import assert_allclose
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from o3d_lepard.contact import measure_contact
from o3d_lepard.exports.standalone import icp, thinning
from o3d_lepard.exports.standalone.preparation import prepare
from o3d_lepard.matches import BUDGETS
from o3d_lepard.poses import make_pose, move
from o3d_lepard.sheet import Sheet
from o3d_lepard.surface import Surface, grid_rotation, shared_voxels

VOXEL = 0.1


def batched(array):
    return torch.tensor(np.array(array), dtype=torch.float32)[None]


def thinned(points, capacity=3520):
    given = thinning.Cloud(batched(points), torch.ones(1, len(points), dtype=bool))
    return thinning.thin(given, torch.tensor([VOXEL]), capacity)


def sheet_of(points):
    own = thinned(points)
    return icp.Sheet.of(own, thinning.nearest(own.points, own, 10))


def test_thinning_gives_open3ds_cell_means(room):
    turned = room[1] @ grid_rotation(0)
    corner = np.floor(turned.min(0) / VOXEL) * VOXEL
    expected = cloud(turned).voxel_down_sample_and_trace(VOXEL, corner, turned.max(0) + VOXEL)[0]
    points, valid = thinned(room[1])
    gaps = KDTree(np.asarray(expected.points) @ grid_rotation(0).T).query(points[valid])[0]
    assert 0.98 < len(gaps) / len(expected.points) < 1.001
    assert np.mean(gaps < 1e-4) > 0.99


def test_thinning_past_its_capacity_keeps_some_of_everything(room):
    points, valid = thinned(room[1], 700)
    assert valid.all()
    assert np.quantile(KDTree(points[0]).query(room[1])[0], 0.98) < 3 * VOXEL


def test_neighbours_are_scipys_and_never_padding(room):
    own = thinned(room[1])
    points = own.points[own.valid].numpy()
    assert len(points) < own.valid.numel()
    rows = thinning.nearest(batched(points), own, 16)[0].numpy()
    gaps = np.linalg.norm(points[rows] - points[:, None], axis=2)
    assert_allclose(gaps, KDTree(points).query(points, 16)[0], atol=1e-3)


@pytest.mark.parametrize("unit", [1, 1000])
def test_voxel_sizes_are_the_pipelines(room, unit):
    clouds = [own * unit for own in room[:2]]
    prepared = prepare(*map(batched, clouds), BUDGETS)
    expected = shared_voxels(map(Surface, clouds), BUDGETS, 1.0)
    assert_allclose(prepared.pyramid.voxels[0] * prepared.unit, expected, rtol=0.08)


def test_icp_ends_where_open3ds_does(room):
    source, target, truth = room
    start = make_pose(Rotation.from_rotvec([0.01, -0.015, 0.01]).as_matrix(), [0.03, 0.02, -0.03]) @ truth
    fixed, methods = cloud(target), o3d.pipelines.registration
    fixed.estimate_normals()
    planes = methods.TransformationEstimationPointToPlane()
    expected = methods.registration_icp(cloud(source), fixed, 0.04, truth, planes).transformation
    found = icp.icp(
        sheet_of(source), sheet_of(target), batched([start]), [0.2, 0.1, 0.1, 0.1], torch.tensor(0.02)
    )
    assert gap(source, start, expected) > 0.04
    assert gap(source, found[0, 0].double().numpy(), expected) < 0.01


def test_contact_is_the_pipelines(room):
    source, target = move(room[0], room[2]), room[1]
    poses = np.array([np.eye(4), make_pose(shift=[0.1, 0.15, 0.1])])
    found = icp.measure_contact(
        sheet_of(source), sheet_of(target), batched(poses), torch.tensor([VOXEL]), 2000
    )
    expected = [measure_contact(Sheet(source, VOXEL), Sheet(target, VOXEL), pose) for pose in poses]
    assert_allclose(torch.cat(found).T, expected, rtol=0.2, atol=25)
