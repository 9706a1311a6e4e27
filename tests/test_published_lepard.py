"""The published Lepard against golden vectors from its authors' code, within the vectors' tolerances."""

import json

import numpy as np
import pytest
import torch
from helpers import run_command
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree

import o3d_lepard
from o3d_lepard.evaluation import measures
from o3d_lepard.evaluation.known_pairs import LoadedPair
from o3d_lepard.exports.published_lepard import load_published_lepard, published_lepard_key
from o3d_lepard.lightning_modules.networks.kpfcn import KPConv
from o3d_lepard.lightning_modules.networks.published_lepard import PositionCode
from o3d_lepard.lightning_modules.paper_data import collate_pyramids
from o3d_lepard.lightning_modules.published_losses import stage_losses
from o3d_lepard.matchers import load_matcher
from o3d_lepard.poses import make_pose, move
from o3d_lepard.radius_pyramid import select_matches

VARIANTS = {
    "": {},
    "no_repositioning/": {"repositioning": "none"},
    "sinkhorn/": {"matching": "sinkhorn"},
    "entangled/": {"entangled": True},
    "sinusoidal/": {"position_code": "sinusoidal"},
}


class Golden(dict):
    def __init__(self, path):
        super().__init__(np.load(path))
        self.config = json.loads(str(self["config"]))
        self.state = {k.removeprefix("state/"): torch.from_numpy(v) for k, v in self.items() if "state/" in k}

    def network(self, **changes):
        bins = {
            f"{name}.bin_score": torch.tensor(0.75)
            for name in ("coarse_matching", "coarse_transformer.layers.2.0")
        }
        state = self.state | (bins if "matching" in changes else {})
        return load_published_lepard(state, neighbour_limits=self.config["neighborhood_limits"], **changes)[0]

    def pair(self, name="input"):
        truth = make_pose(self[f"{name}/rot"], self[f"{name}/trans"][:, 0])
        return LoadedPair(self[f"{name}/src"], self[f"{name}/tgt"], truth, self.get(f"{name}/flow"))

    def batch(self, *names):
        radius = self.config["kpfcn_config"]["coarse_match_radius"]
        return collate_pyramids([self.pair(name) for name in names], self.network().settings, radius)

    def rows(self, points, level):
        """Of our points, in the order of the stored ones."""
        cut, stored = self[f"pyramid/lengths_{level}"][0], self[f"pyramid/points_{level}"]
        gaps, rows = np.concatenate(
            [KDTree(points[own]).query(stored[own]) for own in (np.s_[:cut], np.s_[cut:])], 1
        )
        assert len(points) == len(stored)
        assert gaps.max() < 2e-6
        return rows.astype(int) + cut * (np.arange(len(rows)) >= cut)

    def ends(self, points):
        """Our rows for the stored source points and target points at the matched level."""
        cut = self["pyramid/lengths_2"][0]
        rows = self.rows(points, 2)
        return rows[:cut], rows[cut:] - cut

    def total(self, losses):
        return sum(loss.focal + self.config["train_loss"]["motion_weight"] * loss.warp for loss in losses)


@pytest.fixture(params=["3dmatch", "4dmatch"])
def golden(reference, request):
    return Golden(reference / f"lepard_{request.param}.npz")


def test_pyramid_and_true_matches(golden):
    pyramid, (truth,), _ = golden.batch("input")
    rows = [golden.rows(points, level) for level, points in enumerate(pyramid.points)]
    padded = [np.r_[own, len(own)] for own in rows]
    for name, tables, step in ("neighbors", pyramid.neighbours, 0), ("pools", pyramid.pools, 1):
        for level, table in enumerate(tables):
            stored = padded[level][golden[f"pyramid/{name}_{level}"]]
            assert_array_equal(np.sort(table[rows[level + step]]), np.sort(stored))
    assert_array_equal(pyramid.parents[rows[2]], padded[3][golden["pyramid/upsamples_2"][:, 0]])
    own, other = golden.ends(pyramid.points[2])
    assert {(own[i], other[j]) for i, j in golden["gt/matches"]} == set(map(tuple, truth.matches.tolist()))


@torch.no_grad()
def test_features(golden):
    network, pyramid, seen = golden.network(), golden.batch("input").pyramid, {}
    blocks = network.backbone.blocks
    watched = {f"backbone/encoder_{index}": block for index, block in enumerate(blocks)}
    watched |= {"backbone/kpconv_1": blocks[1].conv, "backbone/kpconv_2": blocks[2].conv}
    watched |= {
        "backbone/coarse": network.backbone,
        "layer_1": network.first_layers,
        "layer_4": network.last_layers,
    }
    for name, module in watched.items():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    network(pyramid)
    rows = {len(points): golden.rows(points, level) for level, points in enumerate(pyramid.points)}
    for name in watched:
        if name.startswith("layer"):
            found, stored = torch.cat(seen[name], 1)[0], np.r_[golden[f"{name}/src"], golden[f"{name}/tgt"]]
        else:
            found, stored = seen[name], golden[name]
        assert_allclose(found[rows[len(found)]], stored, atol=1e-3, err_msg=name)
    source = torch.from_numpy(golden["pyramid/points_2"][: golden["pyramid/lengths_2"][0]])
    angles = PositionCode.at(source, network.settings).angles.flatten(1)
    assert_allclose(torch.stack([angles.cos(), angles.sin()], -1), golden["position/src"][:, ::2], atol=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_matches_poses_and_losses(golden, variant):
    batch = golden.batch("input")
    found = golden.network(**VARIANTS[variant])(batch.pyramid)
    losses = stage_losses(found, batch.truths, variant == "sinkhorn/")
    for name, stage, loss in zip(("final", "first"), found[0].stages[::-1], losses[::-1], strict=False):
        assert_allclose(stage.pose[:3, :3], golden[f"{variant}{name}/R"], atol=2e-4)
        assert_allclose(stage.pose[:3, 3], golden[f"{variant}{name}/t"], atol=2e-4)
        assert_allclose(stage.condition, golden[f"{variant}{name}/condition"], rtol=1e-3)
        assert_allclose(loss, [golden[f"{variant}loss/{name}_{part}"] for part in loss._fields], atol=1e-4)
    assert_allclose(golden.total(losses), golden[f"{variant}loss/total"], atol=1e-4)
    confidence = found[0].stages[-1].confidence.numpy()[np.ix_(*golden.ends(batch.pyramid.points[2]))]
    assert_allclose(confidence, golden[f"{variant}final/conf"], atol=1e-5 if variant == "sinkhorn/" else 2e-4)
    assert_array_equal(select_matches(confidence, 0.2, mutual=True), golden[f"{variant}final/matches"])


@torch.no_grad()
def test_a_batch_of_two(golden):
    batch = golden.batch("input", "input2")
    found = golden.network()(batch.pyramid)
    assert_allclose([own.stages[-1].pose[:3, :3] for own in found], golden["batch/final/R"], atol=2e-4)
    assert_allclose(
        golden.total(stage_losses(found, batch.truths, False)), golden["batch/loss/total"], atol=1e-4
    )


def test_gradients(golden):
    network, batch = golden.network(), golden.batch("input")
    golden.total(stage_losses(network(batch.pyramid), batch.truths, False)).backward()
    found = {f"grad/{published_lepard_key(name)}": own.grad for name, own in network.named_parameters()}
    expected = {key: value for key, value in golden.items() if key.startswith("grad/")}
    assert len(expected) == 7
    for key, value in expected.items():
        assert_allclose(found[key].flatten(), value.flatten(), atol=1e-3 * np.abs(value).max())


@pytest.mark.parametrize("repositioning", ["oracle", "random"])
@torch.no_grad()
def test_the_other_repositionings(golden, repositioning):
    """An oracle that is told Procrustes' own pose must give the usual result, and a random turn must not."""
    pyramid = golden.batch("input").pyramid
    first, last = golden.network()(pyramid)[0].stages
    (stage,) = golden.network(repositioning=repositioning)(pyramid, first.pose[None])[0].stages
    assert torch.allclose(stage.confidence, last.confidence) == (repositioning == "oracle")


def test_new_kernel_points_have_the_authors_layout(golden):
    stored = golden.state["backbone.encoder_blocks.0.KPConv.kernel_points"]
    new = KPConv(1, 8, cell := golden.network().settings.cell, 1).kernel_points
    assert_allclose(torch.pdist(new).sort()[0], torch.pdist(stored).sort()[0], atol=0.2 * cell)


def test_the_benchmarks_rmse(reference):
    golden = Golden(reference / "lepard_3dmatch.npz")
    found = [
        measures.benchmark_rmse(pose, golden["rr/gt"], golden["rr/information"])
        for pose in golden["rr/estimates"]
    ]
    assert_allclose(np.square(found), golden["rr/rmse_squared"], atol=1e-9)


def test_full_size_keys_load_and_strangers_are_reported(reference):
    shapes = json.loads((reference / "lepard_keys.json").read_text())
    state = {key: torch.zeros(()).expand(shape) for key, shape in shapes.items()} | {
        "stranger": torch.zeros(1)
    }
    key = "backbone.encoder_blocks.0.KPConv.kernel_points"
    _, settings, unused = load_published_lepard(state | {key: KPConv(1, 8, 0.025, 1).kernel_points})
    assert (settings, unused) == (type(settings)(), ["stranger"])
    with pytest.raises(o3d_lepard.ModelError, match="neither 3DMatch's nor 4DMatch's"):
        load_published_lepard(state | {key: KPConv(1, 8, 0.3, 1).kernel_points})


def test_an_imported_checkpoint_gives_the_authors_matches(reference, tmp_path):
    golden = Golden(reference / "lepard_4dmatch.npz")
    checkpoint = {"state_dict": golden.state, "optimizer": {}, "epoch": 3, "best_loss": np.float64(0.5)}
    torch.save(checkpoint, tmp_path / "best.pth", _use_new_zipfile_serialization=False)
    done = run_command("import", "best.pth", "-o", "model.zip", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "Wrote model.zip\n"), done.stderr
    matcher, pair = load_matcher(tmp_path / "model.zip", "cpu", None), golden.pair()
    assert not matcher.runtime.model.card.verdict.keys() & {"support", "proposal_support", "lead"}
    # The vectors have limits of their own, which the graph does not depend on.
    vars(matcher.runtime.model.card.architecture)["neighbour_limits"] = golden.config["neighborhood_limits"]
    source, target, _ = matcher.match(pair.source, pair.target)
    assert len(source) == len(golden["eval/matches"])
    places = move(source + measures.blended(pair.flow, pair.source, source), pair.truth)
    assert measures.inlier_ratio(places, target, 0.04) == pytest.approx(golden["eval/inlier_ratio"])
    rows = golden["input/metric_index"]
    recall = measures.flow_recall((source, target), pair.source[rows], pair.true_places()[rows])
    assert recall == pytest.approx(golden["eval/nfmr"])
    in_metres, in_millimetres = (
        o3d_lepard.register(
            pair.source * unit, pair.target * unit, matcher=tmp_path / "model.zip", effort="fast"
        )
        for unit in (1.0, 1000.0)
    )
    assert_allclose(in_metres.transformation[:3, :3], in_millimetres.transformation[:3, :3], atol=1e-2)
