from dataclasses import replace
from itertools import islice

import lightning
import numpy as np
import pytest
import torch
from helpers import gap, run_command
from scipy.spatial import KDTree

import o3d_lepard
from o3d_lepard.evaluation import peers
from o3d_lepard.exports.onnx_export import check_against_torch
from o3d_lepard.lightning_modules import fpfh
from o3d_lepard.lightning_modules.data import PointDSCData, generated_matches, generated_pairs
from o3d_lepard.lightning_modules.match_sets import collate_matches
from o3d_lepard.lightning_modules.networks.estimation import squared_residuals
from o3d_lepard.lightning_modules.pointdsc_module import PointDSCModule
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.model_file import SHIPPED_POINTDSC, ModelCard, ModelFile, PointDSCArchitecture, Training


def test_the_training_fpfh_is_open3ds(room):
    cloud = peers.with_normals(np.array(room[0]), 0.1)
    points = np.asarray(cloud.points)
    neighbours = KDTree(points).query(points, 100, distance_upper_bound=0.5)
    ours = fpfh.histograms(points, np.asarray(cloud.normals), *neighbours)
    assert np.isclose(ours, peers.fpfh(cloud, 0.1).data.T, atol=1e-6).mean() > 0.99


@pytest.mark.parametrize("matcher", ["fpfh", "lepard", "scattered"])
def test_labels_follow_from_the_pose(rng, matcher):
    recipe = replace(Recipe.load("pointdsc"), matchers={matcher: 1})
    sets = generated_matches(Dice(rng), recipe, generated_pairs(recipe, rng))
    graph, labels, pose = collate_matches(rng, list(islice(sets, 2)))
    assert 0.005 < labels.mean() < 0.9
    assert torch.equal(squared_residuals(*graph[:2], pose[:, None])[:, 0] < 1, labels.bool())


def test_a_plain_trainer_teaches_a_new_network(tmp_path):
    torch.manual_seed(0)
    brief = {"pairs": 120, "batch": 2, "warmup_pairs": 8, "shuffle_pairs": 0, "validation_pairs": 6}
    recipe = replace(Recipe.load("pointdsc"), matchers={"scattered": 1}, **brief)
    module = PointDSCModule(ModelCard(PointDSCArchitecture(16, 1, 8192, 256), {}, ()), recipe)
    trainer = lightning.Trainer(max_steps=60, accelerator="cpu", default_root_dir=tmp_path, logger=False)
    data = PointDSCData(recipe, batch_size=2)
    before = trainer.validate(module, datamodule=data)[0]
    trainer.fit(module, datamodule=data)
    after = trainer.validate(module, datamodule=data)[0]
    assert all(
        after[f"val/{name}_loss"] < before[f"val/{name}_loss"] for name in ("local", "inlier", "spectral")
    )
    assert after["val/inlier_f1"] > 0.5


def test_the_commands_train_and_export_an_estimator(room, tmp_path):
    (tmp_path / "brief.toml").write_text('method = "pointdsc"\nshuffle_pairs = 0\nvalidation_pairs = 0')
    for command in (
        "train brief.toml --pairs 8 --processes 1",
        "export runs/brief/last.ckpt -o a.zip --calibrate 0",
    ):
        done = run_command(*command.split(), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert ModelFile.read(tmp_path / "a.zip").card.lineage[-1] == Training("brief", 8)
    assert (
        gap(room[0], o3d_lepard.register(*room[:2], estimator=tmp_path / "a.zip").transformation, room[2])
        < 0.01
    )


def test_the_shipped_graph_is_the_torch_network_and_the_check_can_tell():
    model, network = (
        ModelFile.read(SHIPPED_POINTDSC),
        PointDSCModule.from_model(Recipe.load("pointdsc")).network,
    )
    check_against_torch(model, network.eval())
    network.blocks[1].value.weight.data *= 1.5
    with pytest.raises(o3d_lepard.ModelError, match="estimate graph disagrees"):
        check_against_torch(model, network)
