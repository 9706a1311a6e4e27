"""The published PointDSC against golden vectors from its authors' code, within the vectors' tolerances."""

import json

import numpy as np
import pytest
import torch
from helpers import run_command
from numpy.testing import assert_allclose, assert_array_equal

from o3d_lepard import ModelError
from o3d_lepard.estimators import load_estimator
from o3d_lepard.exports.importing import import_checkpoint
from o3d_lepard.exports.published_pointdsc import load_published_pointdsc, published_pointdsc_key
from o3d_lepard.lightning_modules.losses import inlier_loss, spectral_loss
from o3d_lepard.lightning_modules.metrics import InlierScores
from o3d_lepard.lightning_modules.networks import spectral
from o3d_lepard.lightning_modules.networks.estimation import spatial_consistency
from o3d_lepard.lightning_modules.networks.pointdsc import PointDSC
from o3d_lepard.matches import PointMatches
from o3d_lepard.model_file import PublishedPointDSCArchitecture
from o3d_lepard.plugins import registration_pointdsc_based_on_correspondence
from o3d_lepard.poses import rescale


class Golden(dict):
    def __init__(self, path):
        super().__init__(np.load(path))
        config = json.loads(str(self["config"]))
        distances = (config[name] for name in ("inlier_threshold", "sigma_d", "refine_threshold"))
        self.settings = PublishedPointDSCArchitecture(0, 0, 0, *distances)
        self.state = {
            k.removeprefix("state/"): torch.from_numpy(v) for k, v in self.items() if k.startswith("state/")
        }
        self.network, _ = load_published_pointdsc(self.state)

    def batch(self, *inputs):
        """Sources, targets and labels."""
        stacks = (np.stack([self[f"{i}/{field}"] for i in inputs]) for field in ("src", "tgt", "gt_labels"))
        return [torch.from_numpy(stack).float() for stack in stacks]

    def run(self, source, target):
        return self.network(
            source, target, spatial_consistency(source, target, self.settings.consistency_distance)
        )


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
    seeds = spectral.pick_seeds(source, logits, golden.settings.inlier_distance)
    assert_array_equal(seeds[0], golden["test/seeds"])
    poses = spectral.seed_poses(
        golden.network,
        source,
        target,
        features,
        spectral.similar_matches(features, seeds),
        golden.settings.consistency_distance,
    )
    assert_allclose(poses[0], golden["test/seed_trans"], atol=1e-3)


@torch.no_grad()
def test_final_pose_labels_and_scores(golden):
    source, target, labels = golden.batch("input", "input2")
    (poses, _), inliers = spectral.estimate_published(golden.network, source, target, golden.settings)
    assert_allclose(poses[0, 0], golden["test/final_trans"], atol=1e-4)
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


def test_an_imported_checkpoint_gives_the_authors_pose_in_any_unit(reference, tmp_path):
    golden = Golden(reference / "pointdsc_kitti.npz")
    torch.save(golden.state | {"gamma": torch.zeros(1)}, tmp_path / "model_best.pkl")
    done = run_command("import", "model_best.pkl", "-o", "model.zip", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "no use for: gamma\n" in done.stdout
    source, target = (1000 * golden[f"input/{side}"].astype(float) for side in ("src", "tgt"))
    distance, truth = 1000 * golden.settings.inlier_distance, golden["test/final_trans"]
    estimator = load_estimator(tmp_path / "model.zip", "cpu", None)
    poses, probabilities = estimator.estimate(PointMatches(source, target, np.ones(len(source))), distance)
    assert_allclose(rescale(poses[0], 1e-3), truth, atol=1e-3)
    assert_allclose(probabilities, 1 / (1 + np.exp(-golden["test/confidence"])), atol=1e-3)
    rows = np.arange(len(source))
    result = registration_pointdsc_based_on_correspondence(
        source, target, np.c_[rows, rows], distance, estimator=tmp_path / "model.zip"
    )
    assert_allclose(rescale(result.transformation, 1e-3), truth, atol=0.1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: [1, 2], "neither Lepard's nor PointDSC's"),
        (lambda state: state | {"sigma": torch.tensor([np.nan])}, "not finite"),
        (lambda state: state | {"sigma_spat": torch.tensor([0.37])}, "--inlier-distance"),
        (lambda state: state | {"hook": print}, "plain tensors"),
    ],
)
def test_checkpoints_that_cannot_be_imported_are_named(reference, tmp_path, change, cause):
    torch.save(change(Golden(reference / "pointdsc_3dmatch.npz").state), tmp_path / "bad.pkl")
    with pytest.raises(ModelError, match=cause):
        import_checkpoint(tmp_path / "bad.pkl", tmp_path / "model.zip")
    assert not (tmp_path / "model.zip").exists()
