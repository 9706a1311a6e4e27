import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import open3d as o3d
import pytest
from helpers import cad_model, cloud, gap

import o3d_lepard
from o3d_lepard.plugins import registration_lepard
from o3d_lepard.poses import make_pose, move, random_rotation, rescale

NOISE = 0.003  # of the room's scans


def test_finds_and_trusts_the_true_pose(room, room_result):
    source, _, truth = room
    assert room_result.trusted
    assert gap(source, room_result.transformation, truth) < 2 * NOISE
    rotation = room_result.transformation[:3, :3]
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-12)


@pytest.mark.parametrize("threads", [None, 1])
def test_same_input_gives_the_same_output(room, threads):
    first, second = (o3d_lepard.register(*room[:2], threads=threads) for _ in range(2))
    assert first.to_dict() == second.to_dict()


def test_threads_and_forked_workers_give_the_same_output(room, room_result):
    target = o3d_lepard.prepare(room[1])
    for pool in ThreadPoolExecutor(4), ProcessPoolExecutor(2, multiprocessing.get_context("fork")):
        with pool:
            results = list(pool.map(o3d_lepard.register, [room[0]] * 4, [target] * 4, timeout=100))
        assert [result.to_dict() for result in results] == [room_result.to_dict()] * 4


def test_a_copy_is_aligned_exactly(room, rng):
    source, pose = room[0], make_pose(random_rotation(rng), (1, 2, 3))
    assert gap(source, o3d_lepard.register(source, move(source, pose)).transformation, pose) < NOISE / 1000


def test_the_pose_is_as_exact_as_open3ds_icp_from_the_true_one(room, room_result):
    source, target, steps = cloud(room[0]), cloud(room[1]), o3d.pipelines.registration
    target.estimate_normals()
    theirs = steps.registration_icp(
        source, target, 0.03, room[2], steps.TransformationEstimationPointToPlane()
    )
    assert gap(room[0], room_result.transformation, room[2]) < 1.3 * gap(
        room[0], theirs.transformation, room[2]
    )


@pytest.mark.parametrize("unit", [1000, 1e-6, 39.37])
def test_unit_does_not_matter(room, room_result, unit):
    source, target, _ = room
    result = o3d_lepard.register(source * unit, target * unit)
    assert gap(source, rescale(result.transformation, 1 / unit), room_result.transformation) < NOISE / 10
    assert result.voxel_size == pytest.approx(room_result.voxel_size * unit, rel=1e-2)


def test_map_coordinates_do_not_matter(room, room_result):
    source, target, _ = room
    here, there = make_pose(shift=(4.5e5, 5.4e6, 300)), make_pose(shift=(-7e6, 2e6, 0))
    result = o3d_lepard.register(move(source, here), move(target, there))
    local = np.linalg.inv(there) @ result.transformation @ here
    assert gap(source, local, room_result.transformation) < NOISE / 10
    assert result.fitness == pytest.approx(room_result.fitness, abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_rotation_and_point_order_do_not_matter(room, room_result, seed):
    source, target, _ = room
    rng = np.random.default_rng(seed)
    here, there = (make_pose(random_rotation(rng), rng.normal(0, 9, 3)) for _ in range(2))
    result = o3d_lepard.register(rng.permutation(move(source, here)), rng.permutation(move(target, there)))
    assert (
        gap(source, np.linalg.inv(there) @ result.transformation @ here, room_result.transformation) < NOISE
    )


def test_rows_that_are_not_finite_change_nothing_but_the_indices(room, room_result):
    source, target, _ = room
    holes = np.array([[np.nan] * 3, [0, np.inf, 0], [1, 1, 1.7e308]] * 50)
    result = o3d_lepard.register(np.r_[holes, source], np.r_[holes, target, holes])
    np.testing.assert_array_equal(result.transformation, room_result.transformation)
    np.testing.assert_array_equal(result.correspondence_set, np.array(room_result.correspondence_set) + 150)


def test_strays_and_zero_rows_do_not_set_the_scale(room, room_result, rng):
    source, target, truth = room
    junk = np.r_[rng.uniform(-60, 60, (len(source) // 20, 3)), np.zeros((3 * len(source), 3)), [[3e38] * 3]]
    result = o3d_lepard.register(np.r_[source, junk], np.r_[junk, target])
    assert result.voxel_size == pytest.approx(room_result.voxel_size, rel=0.1)
    assert gap(source, result.transformation, truth) < 2 * NOISE


def test_every_kind_of_input_gives_the_same_pose(room, room_result, tmp_path):
    source, target, _ = room
    o3d.io.write_point_cloud(tmp_path / "a.ply", cloud(source))
    tensor = o3d.t.geometry.PointCloud.from_legacy(cloud(source))
    kinds = (
        cloud(source),
        tensor,
        tensor.point.positions,
        np.asfortranarray(source, np.float32),
        source.tolist(),
    )
    prepared = pickle.loads(pickle.dumps(o3d_lepard.prepare(source)))
    for given in (*kinds, tmp_path / "a.ply", str(tmp_path / "a.ply"), prepared, prepared):
        np.testing.assert_array_equal(
            o3d_lepard.register(given, target).transformation, room_result.transformation
        )


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_mesh_counts_with_its_faces(as_tensor, rng):
    mesh = cad_model()
    o3d.utility.random.seed(0)
    pose = make_pose(random_rotation(rng), (1, 2, 3))
    scan = move(np.asarray(mesh.sample_points_uniformly(9000).points), pose)
    result = o3d_lepard.register(o3d.t.geometry.TriangleMesh.from_legacy(mesh) if as_tensor else mesh, scan)
    assert gap(mesh.vertices, result.transformation, pose) < 0.02


@pytest.mark.parametrize("distance", [None, 0.02])
def test_scores_are_open3ds(room, distance):
    source, target = cloud(room[0]), cloud(room[1])
    result = o3d_lepard.register(source, target, max_correspondence_distance=distance)
    assert distance in (None, result.max_correspondence_distance)
    theirs = o3d.pipelines.registration.evaluate_registration(
        source, target, result.max_correspondence_distance, result.transformation
    )
    information = o3d.pipelines.registration.get_information_matrix_from_point_clouds(
        source, target, result.max_correspondence_distance, result.transformation
    )
    source.transform(result.transformation)  # as users do, before the scores are first read
    assert isinstance(result, o3d.pipelines.registration.RegistrationResult)
    assert (result.fitness, result.inlier_rmse) == pytest.approx((theirs.fitness, theirs.inlier_rmse))
    np.testing.assert_allclose(result.information, information, atol=1e-5)
    assert sorted(map(tuple, result.correspondence_set)) == sorted(map(tuple, theirs.correspondence_set))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))])
def test_result_survives_copying(room_result, duplicate):
    np.testing.assert_array_equal(duplicate(room_result).correspondence_set, room_result.correspondence_set)
    assert duplicate(room_result).to_dict() == room_result.to_dict()


@pytest.mark.parametrize("effort", ["fast", "thorough"])
def test_other_efforts(room, effort):
    source, target, truth = room
    assert gap(source, o3d_lepard.register(source, target, effort=effort).transformation, truth) < 2 * NOISE


def test_plugin_leaves_a_pose_that_open3ds_icp_finishes(room, room_result):
    source, target = cloud(room[0]), cloud(room[1])
    found = registration_lepard(source, target, 0.05)
    assert found.max_correspondence_distance == 0.05
    assert not np.array_equal(found.transformation, room_result.transformation)
    refined = o3d.pipelines.registration.registration_icp(source, target, 0.02, found.transformation)
    assert gap(room[0], refined.transformation, room[2]) < 0.01


def test_matches_index_the_given_rows(room):
    source, target, truth = room
    source = np.r_[np.full((100, 3), np.nan), source]
    pairs, confidences = o3d_lepard.match(source, target)
    misses = np.linalg.norm(move(source[pairs[:, 0]], truth) - target[pairs[:, 1]], axis=1)
    assert len(pairs) == len(confidences) > 100
    assert np.mean(misses < 0.3) > 0.9
    assert (np.diff(confidences) <= 0).all()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.empty((0, 3)), "is empty"),
        (o3d.geometry.PointCloud(), "is empty"),
        (o3d.t.geometry.PointCloud(), "is empty"),
        (np.eye(3), "has 3 points"),
        (np.full((99, 3), np.nan), "0 are finite"),
        (np.eye(99, 3) + 1e200, "0 are finite and below 1e"),
        (np.float32(np.random.default_rng(0).normal(5e6, 2, (999, 3))), "single precision"),
        (np.random.default_rng(0).normal((8.5, 47.4, 400), (1e-4, 1e-4, 3), (999, 3)), "latitude"),
        (np.ones((99, 3)), "same point"),
        (np.tile(np.eye(3), (99, 1)), "distinct points"),
        (np.ones((3, 99)), r"shape \(3, 99\)"),
        (np.ones((99, 4)), r"shape \(99, 4\)"),
        (np.ones(99), r"shape \(99,\)"),
        ([[1, 2, 3], [1, 2]], "different lengths"),
        (None, "got NoneType"),
        (np.broadcast_to(np.ones(3), (300_000_000, 3)), "more than 200,000,000 points"),
    ],
)
def test_unusable_clouds_are_refused(room, bad, cause):
    with pytest.raises(o3d_lepard.CloudError, match=f"the source: .*{cause}"):
        o3d_lepard.register(bad, room[1])
    with pytest.raises(ValueError, match=f"the target: .*{cause}"):
        o3d_lepard.register(room[0], bad)


@pytest.mark.parametrize(
    "option",
    [
        {"init": np.eye(3)},
        {"init": np.diag([2, 2, 2, 1])},
        {"init": "identity"},
        {"within": 5},
        {"within": (5, -1)},
        {"within": (np.nan, 1)},
        {"effort": "max"},
        {"effort": ["fast"]},
        {"estimator": "magic"},
        {"device": "tpu"},
        {"threads": 0},
        {"matcher": 3},
        {"max_correspondence_distance": -1},
        {"max_correspondence_distance": np.nan},
    ],
)
def test_bad_options_are_named(room, option):
    with pytest.raises(o3d_lepard.InputError, match=next(iter(option))):
        o3d_lepard.register(*room[:2], **option)
