import json
import re
import shlex
from itertools import islice
from pathlib import Path

import moving
import numpy as np
import open3d as o3d
import pytest
import torch
from helpers import cloud, run_command, with_brief_recipe
from numpy.testing import assert_allclose
from scipy.spatial import KDTree

import o3d_lepard
from o3d_lepard.exports.onnx_export import check_against_torch
from o3d_lepard.lightning_modules.deformable_module import DeformableModule
from o3d_lepard.lightning_modules.examples import collate, make_example, true_gaps
from o3d_lepard.lightning_modules.own_animations import open_animations
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.repeats import Repeats
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.shapes.animations import SHAPES
from o3d_lepard.lightning_modules.shapes.renders import rendered_pairs
from o3d_lepard.model_file import SHIPPED_DEFORMABLE, SHIPPED_LEPARD, ModelFile
from o3d_lepard.pyramid import Pyramid

PAGE = (Path(__file__).parent.parent / "docs" / "deformable.md").read_text()


def distances_to(vertices, triangles, points):
    scene = o3d.t.geometry.RaycastingScene()
    scene.add_triangles(o3d.t.geometry.TriangleMesh.from_legacy(moving.mesh(vertices, triangles)))
    return scene.compute_distance(points.astype(np.float32)).numpy()


@pytest.mark.parametrize("kind", SHAPES)
def test_shapes_bend_without_stretching_and_the_flow_ends_on_them(kind, rng):
    frames, triangles, _ = shape = moving.animation(kind)
    before, after = (np.linalg.norm(np.subtract(*own[triangles[:, :2].T]), axis=1) for own in frames[:2])
    assert np.median(np.abs(np.log(after / before))) < 0.1
    assert np.linalg.norm(frames[0] - frames[-1], axis=1).mean() > 0.03
    pair = next(rendered_pairs(Dice(rng), shape))
    assert min(distances_to(own, triangles, pair.moved).max() for own in frames) < 1e-3
    assert min(np.median(distances_to(own, triangles, pair.source)) for own in frames) < 0.01


def test_examples_know_where_their_points_belong_also_when_mirrored(rng):
    example = make_example(rng, moving.moved_pair(), (4096, 1152, 352), 0.5)
    assert np.median(KDTree(example.target.fine).query(example.middle_places)[0]) < 0.25
    batch = collate([example])
    repeated = list(Repeats([batch], 8, batch.pose.device, [0]))
    assert {own.source.fine.equal(-batch.source.fine) for own in repeated} == {False, True}
    real = np.s_[0, : len(example.source.coarse), : len(example.target.coarse)]
    assert all(true_gaps(own, "coarse")[real].equal(true_gaps(batch, "coarse")[real]) for own in repeated)


@torch.no_grad()
def test_the_network_tells_left_from_right_whatever_the_padding(rng):
    network = DeformableModule.from_model(Recipe.load("deformable")).network.eval()
    example = make_example(rng, moving.moved_pair(), (4096, 1152, 352), 0.5)
    batch, count = (
        collate([example, make_example(rng, moving.moved_pair(), (4096, 1152, 352), 0.7)]),
        len(example.source.coarse),
    )
    for own in batch.mirrored(), batch:
        clouds = network.encode_and_match(own.source, own.target, own.coarse_valid, own.middle_valid)[1]
        found = network.region_head(clouds[0].coarse_features)[0, :count].unflatten(-1, (3, -1)).argmax(-1)
        assert (found // 4 == own.regions[0][0, :count] // 4)[:, 1].float().mean() > 0.8
    padded = network.encoder(batch.source, (batch.middle_valid[0], batch.coarse_valid[0]))
    bare = network.encoder(Pyramid(*(torch.from_numpy(field)[None] for field in example.source)))
    assert_allclose(padded.coarse_features[0, :count], bare.coarse_features[0], atol=0.01, rtol=1e-3)


def test_the_shipped_graphs_are_the_torch_network():
    recipe = Recipe.load("deformable")
    check_against_torch(
        ModelFile.read(SHIPPED_DEFORMABLE), DeformableModule.from_model(recipe).network.eval()
    )
    assert DeformableModule.from_model(recipe, SHIPPED_LEPARD).card.architecture.method == "deformable"


def test_bad_animations_are_named(tmp_path):
    shape = moving.animation("sheet")
    with pytest.raises(o3d_lepard.InputError, match="holds no animation"):
        open_animations(tmp_path)
    moving.write_frames(tmp_path / "wave", shape)
    assert all(
        len(pair.moved) == len(pair.source)
        for pair in islice(open_animations(tmp_path).held_out(np.random.default_rng(0)), 2)
    )
    for frame, cause in [
        (moving.mesh(shape.frames[0] * 1000, shape.triangles), "in one unit"),
        (moving.mesh(shape.frames[0], shape.triangles[1:]), "differ in their faces"),
    ]:
        o3d.io.write_triangle_mesh(tmp_path / "wave" / "frame3.ply", frame)
        with pytest.raises(o3d_lepard.InputError, match=cause):
            open_animations(tmp_path)


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    shape, pair = moving.animation(), moving.moved_pair()
    moving.write_frames(tmp_path / "animations" / "walk", shape)
    o3d.io.write_triangle_mesh(tmp_path / "mesh.ply", moving.mesh(shape.frames[0], shape.triangles))
    for name, points in {"a.ply": pair.source, "b.ply": pair.target}.items():
        o3d.io.write_point_cloud(tmp_path / name, cloud(points))
    briefly = {
        "train": ("--processes", 1),
        "render": ("--pairs", 2),
        "evaluate": ("--json",),
    }
    for line in re.findall(r"^o3d-lepard .*", PAGE, re.MULTILINE):
        _, *arguments = shlex.split(line, comments=True)
        arguments = with_brief_recipe(arguments, tmp_path) if arguments[0] == "train" else arguments
        done = run_command(*arguments, *briefly.get(arguments[0], ()), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        if arguments[0] == "evaluate":
            assert sum(table["Pairs"] for table in json.loads(done.stdout).values()) == 2
    new, old = ModelFile.read(tmp_path / "mine.zip"), ModelFile.read(SHIPPED_DEFORMABLE)
    assert new.weights != old.weights
    assert new.card.verdict != old.card.verdict
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names := {})
    assert len(names["bent"].triangles) == len(shape.triangles)
