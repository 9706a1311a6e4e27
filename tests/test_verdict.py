import numpy as np
import open3d as o3d
import pytest
from helpers import gap

import o3d_lepard
from o3d_lepard.lightning_modules.scenes.pairs import endless_pairs
from o3d_lepard.poses import make_pose, move, random_rotation


def test_unrelated_scans_are_not_trusted():
    pairs = endless_pairs(np.random.default_rng([5, 0]), {"room": 2, "street": 1, "object": 1}, per_scene=1)
    trusted = [o3d_lepard.register(next(pairs).source, next(pairs).target).trusted for _ in range(4)]
    assert not any(trusted)


@pytest.mark.parametrize("factors", [(-1, 1, 1), 1.2, 0.8])
def test_a_mirrored_or_rescaled_scan_is_not_trusted(room, factors):
    assert not o3d_lepard.register(room[0] * factors, room[1]).trusted


SHAPES = {
    "plane": lambda u, v: np.c_[u, 0.6 * v, 0 * u],
    "line": lambda u, v: np.c_[u, 0 * u, 0 * u],
    "sphere": lambda u, v: np.c_[np.sqrt(1 - v * v) * np.cos(2 * u), np.sqrt(1 - v * v) * np.sin(2 * u), v],
    "cylinder": lambda u, v: np.c_[np.cos(2 * u), np.sin(2 * u), 2 * v],
    "corner": lambda u, v: np.c_[np.maximum(u, 0), 0.7 * np.minimum(u, 0), v],
}


@pytest.mark.parametrize("noise", [0, 0.005])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_that_slide_are_not_trusted(shape, noise, rng):
    source, target = (rng.normal(SHAPES[shape](*rng.uniform(-1, 1, (2, 8000))), noise) for _ in range(2))
    result = o3d_lepard.register(source @ random_rotation(rng), target)
    assert not result.trusted
    assert "slide or spin" in result.reason
    assert np.isfinite(result.transformation).all()


@pytest.mark.parametrize(
    ("factor", "words"), [(1000, "source is divided by 1000"), (0.3048, "feet and metres")]
)
def test_mixed_units_are_named(room, factor, words):
    result = o3d_lepard.register(room[0] * factor, room[1])
    assert not result.trusted
    assert "different units" in result.reason
    assert words in result.reason


def test_a_sure_pose_has_no_rivals(room_result):
    assert room_result.confidence > 0.99
    assert room_result.rivals == []


@pytest.mark.parametrize("shift", [(9, 0, 0), (0, 7, 0), (-5, 0, 6)])
def test_a_repeated_place_gives_both_poses(room, shift):
    source, target, truth = room
    step = make_pose(shift=shift)
    result = o3d_lepard.register(source, np.r_[target, move(target, step)])
    assert not result.trusted
    assert "two poses" in result.reason
    for wanted in truth, step @ truth:
        assert min(gap(source, pose, wanted) for pose in (result.transformation, *result.rivals)) < 0.05


@pytest.mark.parametrize("seed", range(4))
def test_a_symmetric_shape_is_not_trusted(seed):
    o3d.utility.random.seed(seed)
    shape = o3d.geometry.TriangleMesh.create_box(3, 2, 1).translate((-1.5, -1, 0))
    if seed % 2:  # two poses, where the plain box has four
        shape += o3d.geometry.TriangleMesh.create_box(1, 0.4, 0.7).translate((-0.5, -0.2, 1))
    source, target = (np.asarray(shape.sample_points_uniformly(9000).points) for _ in range(2))
    result = o3d_lepard.register(source @ random_rotation(np.random.default_rng(seed)), target)
    assert not result.trusted
    assert result.rivals
