from dataclasses import replace

import numpy as np
import open3d as o3d
import pytest
from make_demo_pair import make_pair
from scipy.spatial import KDTree

from o3d_lepard.lightning_modules.data import Stream, generated_pairs
from o3d_lepard.lightning_modules.examples import make_example
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.scenes import raycast
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.layout import Place
from o3d_lepard.lightning_modules.scenes.pairs import SCENES, endless_pairs
from o3d_lepard.poses import make_pose, move, random_rotation

MESH = o3d.geometry.TriangleMesh
UNIT_SHAPES = {
    raycast.BOX: MESH.create_box(2, 2, 2).translate((-1, -1, -1)),
    raycast.BALL: MESH.create_sphere(1, 150),
    raycast.TUBE: MESH.create_cylinder(1, 2, 400),
}


@pytest.mark.parametrize("kind", UNIT_SHAPES)
def test_ranges_agree_with_open3ds_ray_caster(kind, rng):
    half, turn, centre = np.array([0.9, 0.5, 0.7]), random_rotation(rng), np.array([3, 0.1, -0.2])
    place = Place(Dice(rng))
    place.add(centre, 2 * half, kind, turn)
    rays = rng.normal((1, 0, 0), 0.2, (2000, 3))
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    ranges, hits = raycast.cast(np.zeros(3), rays, place.solids(), 10.0)
    scene = o3d.t.geometry.RaycastingScene()
    scene.add_triangles(
        o3d.t.geometry.TriangleMesh.from_legacy(
            MESH(UNIT_SHAPES[kind]).transform(make_pose(turn * half, centre))
        )
    )
    expected = scene.cast_rays(np.float32(np.c_[0 * rays, rays]))["t_hit"].numpy()
    assert 0.2 < np.mean(hits == 0) < 0.9
    assert np.isclose(np.where(hits == 0, ranges, np.inf), expected, atol=2e-3).mean() > 0.99


@pytest.mark.parametrize("scene", SCENES)
def test_examples_overlap_at_their_true_pose(scene, rng):
    pair = next(endless_pairs(rng, {scene: 1}))
    source, target, pose, *_ = make_example(rng, pair, (4096, 1152, 352), 1.0)
    gaps = KDTree(target.fine).query(move(source.fine, pose))[0]
    assert np.sum(gaps < source.voxels[0]) > 0.6 * pair.overlap * min(len(source.fine), len(target.fine))


def test_streams_repeat_only_for_the_same_seed_and_rank():
    recipe = replace(Recipe.load(), shuffle_pairs=0)

    def first(seed, rank):
        return next(iter(Stream(lambda own, _: generated_pairs(recipe, own), seed, rank))).source.tobytes()

    assert first([0, 1, 0], 0) == first([0, 1, 0], 0)
    assert len({first([0, 1, 0], 0), first([0, 1, 0], 1), first([0, 1, 8], 0)}) == 3


def test_the_shipped_demo_pair_is_the_generated_one(room):
    for shipped, made in zip(room, make_pair().values(), strict=True):
        np.testing.assert_allclose(shipped.mean(0), made.mean(0), atol=1e-3)
