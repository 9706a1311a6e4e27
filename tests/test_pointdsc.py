"""The published PointDSC against golden vectors from its authors' code, within the vectors' tolerances."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from o3d_lepard import ModelError
from o3d_lepard.exports.published import load_published_pointdsc, published_pointdsc_key
from o3d_lepard.lightning_modules.losses import inlier_loss, spectral_loss
from o3d_lepard.lightning_modules.metrics import InlierScores
from o3d_lepard.lightning_modules.networks import spectral
from o3d_lepard.lightning_modules.networks.estimation import spatial_consistency
from o3d_lepard.lightning_modules.networks.pointdsc import PointDSC


class Golden(dict):
    def __init__(self, path):
        super().__init__(np.load(path))
        config = json.loads(str(self["config"]))
        self.distances = spectral.Distances(
            config["inlier_threshold"], config["sigma_d"], config["refine_threshold"]
        )
        state = {
            k.removeprefix("state/"): torch.from_numpy(v) for k, v in self.items() if k.startswith("state/")
        }
        self.network, _ = load_published_pointdsc(state)

    def batch(self, *inputs):
        """Sources, targets and labels."""
        stacks = (np.stack([self[f"{i}/{field}"] for i in inputs]) for field in ("src", "tgt", "gt_labels"))
        return [torch.from_numpy(stack).float() for stack in stacks]

    def run(self, source, target):
        return self.network(source, target, spatial_consistency(source, target, self.distances.consistency))


@pytest.fixture(params=["3dmatch", "kitti"])
def golden(reference, request):
    return Golden(reference / f"pointdsc_{request.param}.npz")


@torch.no_grad()
def test_features_seeds_and_hypotheses(golden):
    source, target, _ = golden.batch("input")
    features, logits = golden.run(source, target)
    assert_allclose(features[0], golden["test/normed_features"], atol=2e-4)
    assert_allclose(logits[0], golden["test/confidence"], atol=5e-4)
    assert_allclose(golden.network.similarity(features)[0], golden["val/similarity"], atol=2e-4)
    seeds = spectral.pick_seeds(source, logits, golden.distances.inlier)
    assert_array_equal(seeds[0], golden["test/seeds"])
    poses = spectral.seed_poses(golden.network, source, target, features, seeds, golden.distances.consistency)
    assert_allclose(poses[0], golden["test/seed_trans"], atol=1e-3)


@torch.no_grad()
def test_final_pose_labels_and_scores(golden):
    source, target, labels = golden.batch("input", "input2")
    pose, inliers, _ = spectral.estimate_pose(golden.network, source, target, golden.distances)
    assert_allclose(pose[0], golden["test/final_trans"], atol=1e-4)
    assert_array_equal(inliers[0], golden["test/final_labels"])
    scores = InlierScores()(inliers[0], labels[0].bool())
    assert_allclose(scores, [golden[f"metric/{name}"] for name in ("precision", "recall", "f1")], atol=1e-6)


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize(
    ("stage", "inputs", "tolerance"), [("val", ["input"], 1e-4), ("train", ["input", "input2"], 2e-4)]
)
@torch.no_grad()
def test_losses(golden, stage, inputs, tolerance, balanced):
    source, target, labels = golden.batch(*inputs)
    golden.network.train(stage == "train")
    features, logits = golden.run(source, target)
    found = (
        inlier_loss(logits, labels, balanced),
        spectral_loss(golden.network.similarity(features), labels, balanced),
    )
    expected = [golden[f"{stage}/loss_{name}{'_balanced' * balanced}"] for name in ("class", "sm")]
    assert_allclose(found, expected, atol=tolerance)


def test_gradients(golden):
    source, target, labels = golden.batch("input")
    features, logits = golden.run(source, target)
    (inlier_loss(logits, labels) + spectral_loss(golden.network.similarity(features), labels)).backward()
    found = {f"grad/{published_pointdsc_key(name)}": p.grad for name, p in golden.network.named_parameters()}
    expected = {key: value for key, value in golden.items() if key.startswith("grad/")}
    assert len(expected) == 5
    for key, value in expected.items():
        assert_allclose(found[key].flatten(), value.flatten(), atol=2e-2 * np.abs(value).max())


def test_full_size_keys_load_and_strangers_are_reported(reference):
    shapes = json.loads((reference / "pointdsc_keys.json").read_text())
    state = {key: torch.zeros(shape) for key, shape in shapes.items()}
    network, unused = load_published_pointdsc(state | {"gamma": torch.zeros(1)})
    assert unused == ["gamma", "sigma_spat"]
    assert [p.shape for p in network.parameters()] == [p.shape for p in PointDSC().parameters()]
    del state["classification.2.bias"]
    with pytest.raises(ModelError, match=r"lacks 'classification\.2\.bias'"):
        load_published_pointdsc(state)
