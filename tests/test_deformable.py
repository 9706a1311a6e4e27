import json
import pickle

import moving
import numpy as np
import open3d as o3d
import pytest
from helpers import cloud, run_command
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.transform import Rotation

import o3d_lepard
from o3d_lepard.evaluation import datasets, measures, warps
from o3d_lepard.model_file import SHIPPED_DEFORMABLE, SHIPPED_LEPARD
from o3d_lepard.poses import best_pose, move, random_rotation


@pytest.fixture(scope="module")
def pair():
    found = moving.moved_pair()
    for array in (found.source, found.target):
        array.flags.writeable = False
    return found


@pytest.fixture(scope="module")
def result(pair):
    return o3d_lepard.register_deformable(*pair[:2])


def error(points, pair):
    seen = measures.seen_by(pair.target, pair.moved, 0.03)
    return np.linalg.norm(points - pair.moved, axis=1)[seen].mean()


def test_a_body_is_warped_far_better_than_any_pose_moves_it(pair, result):
    assert error(result.points, pair) < error(move(pair.source, best_pose(pair.source, pair.moved)), pair) / 3
    assert result.trusted
    assert not result.rigid
    right = np.linalg.norm(result.points - pair.moved, axis=1) < result.voxel_size
    assert result.point_confidences[right].mean() > result.point_confidences[~right].mean()


def test_matches_are_rows_of_the_given_clouds(pair, result):
    rows, confidences = o3d_lepard.match(*pair[:2], deformable=True)
    assert_array_equal(rows, result.matches.pairs)
    assert (np.diff(confidences) <= 0).all()
    assert measures.inlier_ratio(pair.moved[rows[:, 0]], pair.target[rows[:, 1]], 0.04) > 0.7


@pytest.mark.parametrize(("unit", "offset"), [(1000, 0), (0.01, 0), (1, 4e6)])
def test_unit_offset_rotation_and_order_change_little(pair, result, rng, unit, offset):
    order = rng.permutation(len(pair.source))
    source, target = pair.source[order] @ random_rotation(rng), rng.permutation(pair.target)
    changed = o3d_lepard.register_deformable(source * unit - offset, target * unit + offset)
    assert (
        error((changed.points[np.argsort(order)] - offset) / unit, pair) < error(result.points, pair) + 0.015
    )


def test_rows_that_are_not_finite_stay(pair, result):
    changed = o3d_lepard.register_deformable(np.r_[np.full((2, 3), np.nan), pair.source], pair.target)
    assert np.isnan(changed.points[:2]).all()
    assert_array_equal(changed.point_confidences[:2], 0)
    assert_allclose(changed.points[2:], result.points)
    assert_array_equal(changed.matches.pairs, result.matches.pairs + np.array([2, 0]))


def test_a_rigid_pair_comes_back_rigid(pair, room, rng):
    turn, heights = random_rotation(rng), pair.source[:, 1]
    body = pair.source[::2] @ turn, pair.source[1::2][heights[1::2] < np.quantile(heights, 0.8)]
    for source, target, places in (*body, body[0] @ turn.T), (*room[:2], move(room[0], room[2])):
        found = o3d_lepard.register_deformable(source, target)
        assert found.rigid
        assert_allclose(move(source, best_pose(source, found.points)), found.points, atol=1e-9)
        assert np.linalg.norm(found.points - places, axis=1).mean() < found.voxel_size / 10


def test_what_cannot_be_known_is_not_trusted(pair, room, rng):
    ball = rng.normal(size=(8000, 3))
    ball /= np.linalg.norm(ball, axis=1, keepdims=True)
    plane, line = rng.random((8000, 3)) * (1, 1, 0), rng.random((400, 1)) * np.ones(3)
    for source, target in [
        (pair.source, moving.moved_pair("animal").target),
        (pair.source, room[1] / 2),
        *((own[::2], own[1::2]) for own in (ball, plane, line, rng.random((80, 3)))),
    ]:
        found = o3d_lepard.register_deformable(source, target)
        assert not found.trusted
        assert np.isfinite(found.points).all()
    assert "different units" in o3d_lepard.register_deformable(pair.source * 1000, pair.target).reason


def test_warp_keeps_colours_and_faces_and_turns_normals(pair, result):
    assert_array_equal(result.warp(pair.source), result.points)
    given = cloud(pair.source).paint_uniform_color((1, 0, 0))
    given.estimate_normals()
    warped, expected = result.warp(given), cloud(result.points)
    expected.estimate_normals()
    assert_array_equal(given.points, pair.source)
    assert_array_equal(warped.colors, given.colors)
    assert np.median(np.abs(np.vecdot(np.asarray(warped.normals), np.asarray(expected.normals)))) > 0.99
    triangles = np.arange(30).reshape(-1, 3)
    legacy = (
        moving.mesh(pair.source.copy(), triangles).compute_vertex_normals().paint_uniform_color((0, 1, 0))
    )
    for mesh in result.warp(legacy), result.warp(o3d.t.geometry.TriangleMesh.from_legacy(legacy)).to_legacy():
        assert_allclose(mesh.vertices, result.points, atol=1e-4)
        assert_array_equal(mesh.triangles, triangles)
        assert_array_equal(mesh.vertex_colors, legacy.vertex_colors)
    assert result.warp(np.empty((0, 3))).shape == (0, 3)


def test_a_result_is_saved_and_loaded_whole(pair, result, tmp_path):
    result.save(tmp_path / "warp.npz")
    for again in o3d_lepard.DeformableResult.load(tmp_path / "warp.npz"), pickle.loads(pickle.dumps(result)):
        assert again.to_dict() == result.to_dict()
        assert_array_equal(again.warp(pair.source), result.points)
        assert_array_equal(again.point_confidences, result.point_confidences)
        assert_array_equal(again.matches.pairs, result.matches.pairs)
    stored = dict(np.load(tmp_path / "warp.npz"))
    for change, cause in [({"format_version": 2}, "upgrade"), ({"points": np.array([print])}, "pickle")]:
        np.savez(tmp_path / "other.npz", **stored | change)
        with pytest.raises(o3d_lepard.InputError, match=cause):
            o3d_lepard.DeformableResult.load(tmp_path / "other.npz")


def test_rigid_and_deformable_models_are_not_mixed_up(pair):
    with pytest.raises(o3d_lepard.ModelError, match="a deformable one is needed"):
        o3d_lepard.register_deformable(*pair[:2], matcher=SHIPPED_LEPARD)
    with pytest.raises(o3d_lepard.ModelError, match="is a deformable model"):
        o3d_lepard.register(*pair[:2], matcher=SHIPPED_DEFORMABLE)


def test_the_command_writes_all_three_outputs(pair, result, tmp_path):
    o3d.io.write_point_cloud(tmp_path / "a.ply", cloud(pair.source).paint_uniform_color((1, 0, 0)))
    np.save(tmp_path / "b.npy", pair.target)
    outputs = "-o", "out.ply", "--warp", "warp.npz", "--picture", "out.png"
    done = run_command("deform", "a.ply", "b.npy", "--json", *outputs, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == o3d_lepard.DeformableResult.load(tmp_path / "warp.npz").to_dict()
    written = o3d.io.read_point_cloud(tmp_path / "out.ply")
    assert_allclose(written.points, result.points, atol=1e-3)
    assert_array_equal(np.unique(written.colors, axis=0), [[1, 0, 0]])
    red, green, blue = np.array(Image.open(tmp_path / "out.png"), int).T
    assert min(np.mean(blue > red + 50), np.mean(green > np.maximum(red, blue) + 40)) > 0.005


def test_the_least_squares_pose_is_scipys(rng):
    source, target, weights = rng.normal(size=(9, 3)), rng.normal(size=(9, 3)), rng.random(9)
    centred = (own - np.average(own, 0, weights) for own in (target, source))
    expected = Rotation.align_vectors(*centred, weights)[0].as_matrix()
    assert_allclose(best_pose(source, target, weights)[:3, :3], expected, atol=1e-9)


def test_accuracy_on_rendered_meshes(scans):
    (known,) = datasets.find_sets(scans / "deformable").values()
    table = warps.warp_tables(known[::3])["Overlap over 45%"]
    assert table["NFMR %"] > 70
    assert table["End-point error, cm"] < table["Error of the best rigid motion, cm"] / 2
