import json
import os
import pickle
from dataclasses import replace

import lightning
import numpy as np
import paper_folders
import pytest
import torch
from helpers import cloud, gap, run_command

import o3d_lepard
from o3d_lepard.evaluation import datasets
from o3d_lepard.evaluation.known_pairs import load_pair
from o3d_lepard.evaluation.paper_tables import paper_table
from o3d_lepard.lightning_modules.paper_data import PaperData
from o3d_lepard.lightning_modules.published_modules import PublishedLepardModule, PublishedPointDSCModule
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.training import load_checkpoint
from o3d_lepard.model_file import Training
from o3d_lepard.poses import make_pose, move

RR_ALL, RR_STANDARD = (
    "RR, Lepard's protocol (RMSE, all pairs)",
    "RR, standard protocol (RMSE, mean of scenes)",
)


def distances(points, other):
    return np.asarray(cloud(points).compute_point_cloud_distance(cloud(other)))


@pytest.fixture(scope="module")
def patch(room):
    """A small part of the room's overlap, seen by each scan."""
    source, target, truth = room
    placed = move(source, truth)
    overlap = placed[distances(placed, target) < 0.03]
    centre = overlap[np.linalg.norm(overlap - np.median(overlap, axis=0), axis=1).argmin()]
    own, other = (np.linalg.norm(points - centre, axis=1) < 0.75 for points in (placed, target))
    return source[own], target[other], truth


def test_the_two_recall_protocols_differ_as_they_should(tmp_path, room):
    paper_folders.official(tmp_path, *room)
    table = json.loads(run_command("evaluate", tmp_path, "--paper", "--json").stdout)["3DMatch"]
    assert (table["Pairs"], table[RR_ALL], table[RR_STANDARD]) == pytest.approx((3, 200 / 3, 50))
    assert table["FMR"] == pytest.approx(200 / 3)
    assert table["RRE, degrees"] < 3
    assert len(datasets.find_sets(tmp_path)["3DMatch"]) == 2


@pytest.mark.parametrize(
    ("layout", "matcher", "name", "least"),
    [
        ("official_described", "fcgf", "3DMatch", {RR_ALL: 66, "Inlier F1": 55}),
        ("predator", "lepard", "3DMatch", {RR_STANDARD: 100, "IR (inlier ratio)": 20}),
        ("predator", "lepard", "3DLoMatch", {RR_ALL: 100}),
        ("deforming", "lepard", "4DMatch", {"NFMR": 50}),
        ("described_pairs", "fcgf", "KITTI", {"RR, PointDSC's protocol (5 degrees, 60 cm)": 100}),
        ("odometry", "lepard", "KITTI", {"RR, PointDSC's protocol (5 degrees, 60 cm)": 100}),
    ],
)
def test_each_layout_is_scored(tmp_path, room, layout, matcher, name, least):
    getattr(paper_folders, layout)(tmp_path, *room)
    table = paper_table(datasets.require_sets(tmp_path, matcher)[name], matcher, "auto", "cpu")
    assert all(table[measure] >= value for measure, value in least.items()), table


def test_odometry_pairs_lie_under_ten_metres_apart_and_are_corrected(tmp_path, room):
    paper_folders.odometry(tmp_path, *room)
    pairs = datasets.require_sets(tmp_path)["KITTI"]
    assert [(pair.source.stem, pair.target.stem) for pair in pairs] == [
        ("000000", "000002"),
        ("000003", "000005"),
    ]
    source, _, corrected, *_ = load_pair(pairs[0])
    truth = make_pose(shift=(-8.06, 0, 0))
    assert gap(source, corrected, truth) < 0.5 * gap(source, pairs[0].truth, truth)


def test_a_list_of_pairs_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "3DMatch.pkl").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(o3d_lepard.InputError, match=r"3DMatch.pkl.*only arrays"):
        datasets.find_sets(tmp_path)
    assert not (tmp_path / "ran").exists()


SMALL_LEPARD, SMALL_POINTDSC = {"base_width": 16, "width": 48}, {"width": 32, "blocks": 2}


@pytest.mark.parametrize(
    ("name", "layout", "changes"),
    [
        ("published-lepard", "predator", {"epochs": 25}),
        ("published-lepard-4dmatch", "deforming", {"epochs": 25}),
        ("published-pointdsc", "described_fragments", {"epochs": 30, "points": 300, "rate": 3e-3}),
        ("published-pointdsc-kitti", "described_pairs", {"epochs": 30, "points": 300, "rate": 3e-3}),
    ],
)
def test_each_recipe_fits_a_few_pairs(tmp_path, patch, name, layout, changes):
    getattr(paper_folders, layout)(tmp_path, *patch)
    recipe, is_lepard = Recipe.load(name), "lepard" in name
    architecture = recipe.architecture | (SMALL_LEPARD if is_lepard else SMALL_POINTDSC)
    recipe = replace(recipe, architecture=architecture, **changes)
    torch.manual_seed(0)
    module = (PublishedLepardModule if is_lepard else PublishedPointDSCModule).from_model(recipe)
    # Augmented once, so that there is something to fit.
    batches = torch.utils.data.DataLoader(
        list(PaperData(recipe, tmp_path, batch_size=2).train_dataloader()),
        batch_size=None,
        collate_fn=lambda own: own,
    )
    trainer = lightning.Trainer(
        max_epochs=recipe.epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    (before,) = trainer.validate(module, batches)
    trainer.fit(module, batches)
    (after,) = trainer.validate(module, batches)
    assert after["val/loss"] < 0.75 * before["val/loss"], (before, after)
    assert after["val/inlier_ratio" if is_lepard else "val/registration_recall"] > 0.8, (before, after)


def test_the_command_trains_on_odometry_and_keeps_the_best_epoch(tmp_path, patch):
    paper_folders.odometry(tmp_path / "kitti", *patch)
    (tmp_path / "mine.toml").write_text(
        'method = "published-pointdsc"\nepochs = 2\nbatch = 2\npoints = 200\n'
        "[architecture]\nwidth = 16\nblocks = 1\ninlier_distance = 0.6\n"
    )
    done = run_command("train", "mine.toml", "--data", "kitti", "--processes", 1, cwd=tmp_path)
    assert "export runs/mine-kitti/best.ckpt" in done.stdout, done.stderr
    assert load_checkpoint(tmp_path / "runs/mine-kitti/last.ckpt").card.lineage == (Training("mine", 4),)
