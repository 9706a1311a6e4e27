import numpy as np
import pytest
from helpers import cloud
from scipy.spatial.distance import cdist

from o3d_lepard.pyramid import build_pyramid
from o3d_lepard.surface import Surface, grid_rotation, shared_voxels
from o3d_lepard.voxels import thin

BUDGETS = 4096, 1152, 352


def test_thinning_agrees_with_open3d(rng):
    # Open3D's grid starts half a voxel below the lowest point.
    points = np.r_[[[-0.875] * 3], rng.uniform(-0.875, 1, (5000, 3))]
    ours, theirs = thin(points, 0.25), np.asarray(cloud(points).voxel_down_sample(0.25).points)
    np.testing.assert_allclose(ours[ours[:, 0].argsort()], theirs[theirs[:, 0].argsort()])


@pytest.mark.parametrize("share", [0.35, 1])
def test_the_larger_cloud_fills_the_budgets(room, share):
    whole, part = Surface(room[1]), Surface(room[1][room[1][:, 0] < -1])
    voxels = shared_voxels([part, whole], BUDGETS, share)
    sizes = [len(level) for level in build_pyramid(whole.points, voxels, grid_rotation(1))[:3]]
    assert sizes == pytest.approx(np.multiply(BUDGETS, share), rel=0.15)


def test_links_are_the_nearest_points_in_order(room):
    surface = Surface(room[0])
    pyramid = build_pyramid(surface.points, surface.voxels_for(BUDGETS), grid_rotation(0))
    distances = cdist(pyramid.coarse, pyramid.middle)
    linked = np.take_along_axis(distances, pyramid.coarse_to_middle, 1)
    np.testing.assert_allclose(linked, np.sort(distances)[:, :16], atol=1e-5)


def test_a_level_with_few_points_repeats_its_farthest(rng):
    pyramid = build_pyramid(rng.normal(size=(5, 3)), (1e-3, 2e-3, 4e-3), grid_rotation(0))
    assert (pyramid.coarse_to_coarse[:, 4:] == pyramid.coarse_to_coarse[:, 4:5]).all()
    assert (np.sort(pyramid.coarse_to_coarse[:, :5]) == np.arange(5)).all()


def test_far_apart_clusters_keep_their_detail(room):
    assert len(Surface(np.r_[room[0], room[0] + 300]).points) > 5000
