from itertools import islice

import numpy as np
import open3d as o3d
import pytest
import torch
from helpers import cloud
from scipy.spatial.transform import Rotation

from o3d_lepard.lightning_modules.examples import collate, make_example
from o3d_lepard.lightning_modules.lepard_module import LepardModule
from o3d_lepard.lightning_modules.losses import match_loss
from o3d_lepard.lightning_modules.networks.estimation import apply_poses, fit_poses, propose_poses
from o3d_lepard.lightning_modules.networks.geometry import make_surfels
from o3d_lepard.lightning_modules.networks.matching import Similarity, best_matches
from o3d_lepard.lightning_modules.optimiser import MuonWithAdamW
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.scenes.pairs import endless_pairs
from o3d_lepard.poses import make_pose, move, random_rotation, rotation_error
from o3d_lepard.pyramid import Pyramid


def batched(*arrays):
    return [torch.tensor(array, dtype=torch.float32)[None] for array in arrays]


@pytest.mark.parametrize("size", [(1, 1, 1), (1, 1, 0), (1000, 1, 1)])
def test_fitted_pose_is_scipys(rng, size):
    source, weights = rng.normal(size=(60, 3)) * size, rng.random(60)
    target = rng.normal(move(source, make_pose(random_rotation(rng), (1, 2, 3))), 0.05)
    pose = fit_poses(*batched(source, target, weights[None]))[0, 0].double().numpy()
    centres = [np.average(points, 0, weights) for points in (source, target)]
    expected = Rotation.align_vectors(target - centres[1], source - centres[0], weights)[0]
    assert rotation_error(pose, make_pose(expected.as_matrix())) < 0.01
    np.testing.assert_allclose(move(centres[0][None], pose)[0], centres[1], atol=1e-3)


def test_proposals_find_the_pose_among_nine_tenths_outliers(rng):
    truth = make_pose(random_rotation(rng), (5, 0, -3))
    source, target = rng.uniform(-15, 15, (2, 300, 3))
    target[::10] = rng.normal(move(source[::10], truth), 0.1)
    poses, support = propose_poses(*batched(source, target, np.ones(300)), torch.arange(40))
    assert rotation_error(poses[0, support.argmax()].double().numpy(), truth) < 0.5
    assert 28 < support.max() < 31


def test_normals_are_open3ds(room):
    points = room[0][::5]
    reference = cloud(points)
    reference.estimate_normals(o3d.geometry.KDTreeSearchParamKNN(12))
    tree = o3d.geometry.KDTreeFlann(reference)
    patches = points[[tree.search_knn_vector_3d(point, 12)[1] for point in points]]
    normals = make_surfels(*batched(points, patches))[0, :, 3:6].numpy()
    assert np.mean(np.abs(np.vecdot(normals, np.asarray(reference.normals))) > 0.9999) > 0.95


@pytest.fixture(scope="module")
def network():
    return LepardModule.from_model(Recipe.load()).network.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def examples():
    rng = np.random.default_rng([5, 1])
    pairs = islice(endless_pairs(rng, {"room": 1}, per_scene=1), 2)
    return [
        make_example(rng, pair, (4096, 1152, 352), share)
        for pair, share in zip(pairs, (0.3, 0.5), strict=True)
    ]


def all_scores(network, source, target, pose, coarse_valid=(None, None), middle_valid=(None, None)):
    first, clouds = network.encode_and_match(source, target, coarse_valid)
    return [
        stage.scores[0]
        for stage in (
            first,
            *network.rematch(clouds, apply_poses(source.coarse, pose), coarse_valid, middle_valid),
        )
    ]


def unpadded(example):
    source, target = (Pyramid(*(torch.from_numpy(field)[None] for field in side)) for side in example[:2])
    return source, target, torch.from_numpy(example.pose)[None]


def test_padding_and_batching_change_no_score(network, examples):
    batch = collate(examples)
    alone = all_scores(network, *unpadded(examples[0]))
    padded = all_scores(network, *batch[:3], batch.coarse_valid, batch.middle_valid)
    for own, within in zip(alone, padded, strict=True):
        torch.testing.assert_close(within[: len(own), : own.shape[1]], own, atol=0.02, rtol=0)


def test_turning_the_source_changes_no_score(network, examples, rng):
    source, target, pose = unpadded(examples[0])
    (turn,) = batched(make_pose(random_rotation(rng)))
    turned = source._replace(**{name: getattr(source, name) @ turn[:, :3, :3] for name in source._fields[:3]})
    before, after = (
        all_scores(network, source, target, pose),
        all_scores(network, turned, target, pose @ turn),
    )
    for one, other in zip(before, after, strict=True):
        assert (one - other).abs().mean() < 0.01 * one.std()


def test_loss_and_matches_on_a_known_similarity():
    gaps, valid = 50 * (1 - torch.eye(8))[None], (torch.ones(1, 8, dtype=bool),) * 2
    blind = Similarity(torch.zeros(1, 8, 8), torch.zeros(1, 8), torch.zeros(1, 8))
    sure = Similarity(-gaps, torch.full((1, 8), 30.0), torch.full((1, 8), 30.0))
    assert match_loss(blind, gaps, valid) == pytest.approx(np.log(8) / 2 + np.log(2))
    assert match_loss(sure, gaps, valid) == pytest.approx(0, abs=1e-6)
    rows, columns, confidence = best_matches(sure)
    assert (rows[0, :8] == columns[0, :8]).all()
    assert confidence[0].tolist() == pytest.approx([1] * 8 + [0] * 8, abs=1e-6)


def test_the_optimiser_moves_matrices_as_torchs_muon_does():
    torch.manual_seed(0)
    start = [torch.randn(shape) / 10 for shape in [(32, 48), (32, 48), (64, 32), (5,)]]
    ours, theirs = ([torch.nn.Parameter(own.clone()) for own in start] for _ in range(2))
    optimisers = (
        MuonWithAdamW(ours, 0.01, 0.1),
        torch.optim.Muon(theirs[:3], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimiser in optimisers:
            optimiser.step()
    for one, other, before in zip(ours[:3], theirs, start, strict=False):
        assert (one - other).norm() < 0.05 * (other - before).norm()
    assert not ours[3].equal(start[3])
