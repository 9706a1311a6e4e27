import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace

import lightning
import pytest
import torch
from helpers import command_line, gap, run_command

import o3d_lepard
from o3d_lepard.exports.calibration import Contest, calibrate, fit_verdict
from o3d_lepard.exports.graphs import units
from o3d_lepard.exports.onnx_export import check_against_torch, export_unit
from o3d_lepard.exports.samples import sample_inputs
from o3d_lepard.lightning_modules.data import LepardData
from o3d_lepard.lightning_modules.lepard_module import LepardModule
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.training import load_checkpoint
from o3d_lepard.model_file import (
    SHIPPED_LEPARD,
    SHIPPED_POINTDSC,
    LepardArchitecture,
    ModelCard,
    ModelFile,
    Training,
)

BRIEF = """
batch = 4
rate = 1e-5
full_budget_share = 0
shuffle_pairs = 0
validation_pairs = 2
validate_every = 12
save_every = 4
"""
TINY = ModelCard(LepardArchitecture((16, 48, 48), (900, 260, 80), 1), {}, ())


@pytest.fixture(scope="module")
def resumed_run(tmp_path_factory):
    """Two processes, killed after a checkpoint and started again."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "brief.toml").write_text(BRIEF)
    arguments = "train", folder / "brief.toml", "--run", folder, "--device", "cpu", "--processes", 2
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        with subprocess.Popen(command_line(*arguments), start_new_session=True) as first:
            deadline = time.monotonic() + 240
            while (
                not (folder / "last.ckpt").exists() and first.poll() is None and time.monotonic() < deadline
            ):
                time.sleep(0.1)
            os.killpg(first.pid, signal.SIGKILL)
        at_kill = torch.load(folder / "last.ckpt")
        total = at_kill["o3d_lepard"]["pairs_seen"] + 12
        second = run_command(*arguments, "--pairs", total)
    assert second.returncode == 0, second.stderr
    return folder / "last.ckpt", at_kill, total


def test_a_killed_run_resumes_where_it_was(resumed_run):
    path, at_kill, total = resumed_run
    final = torch.load(path)
    assert final["global_step"] == at_kill["global_step"] + 3 == total / 4
    assert final["o3d_lepard"]["pairs_seen"] == total
    adam_steps = {
        int(state["step"]) for state in final["optimizer_states"][0]["state"].values() if "step" in state
    }
    assert adam_steps == {final["global_step"]}
    assert "val/registration_recall" in (path.parent / "logs/version_1/metrics.csv").read_text()


def test_a_checkpoint_exports_to_a_working_model(resumed_run, room, tmp_path):
    path, _, total = resumed_run
    exported = run_command("export", path, "-o", tmp_path / "model.zip", "--calibrate", 0)
    assert exported.returncode == 0, exported.stderr
    model, shipped = ModelFile.read(tmp_path / "model.zip"), ModelFile.read(SHIPPED_LEPARD)
    assert model.card.lineage == (*shipped.card.lineage, Training("brief", total))
    assert model.weights != shipped.weights
    result = o3d_lepard.register(*room[:2], matcher=tmp_path / "model.zip")
    assert gap(room[0], result.transformation, room[2]) < 0.01


def test_a_graph_traced_anew_serves_pairs_of_other_sizes():
    model, network = ModelFile.read(SHIPPED_LEPARD), LepardModule.from_model(Recipe.load()).network.eval()
    inputs = sample_inputs(network, model.card, "room", 0.4)["encode"]
    traced = export_unit(network, units(model.card)["encode"], inputs, model.weights)
    check_against_torch(replace(model, graphs=model.graphs | {"encode": traced}), network)


def test_the_shipped_graphs_are_the_torch_network_and_the_check_can_tell():
    model, network = ModelFile.read(SHIPPED_LEPARD), LepardModule.from_model(Recipe.load()).network.eval()
    check_against_torch(model, network)
    network.blocks[2].across.out.weight.data *= 1.1
    with pytest.raises(o3d_lepard.ModelError, match="match graph disagrees"):
        check_against_torch(model, network)


def test_a_plain_trainer_teaches_a_new_network_on_padded_batches(tmp_path):
    torch.manual_seed(0)
    recipe = replace(
        Recipe.load(), pairs=80, batch=2, rate=4e-3, warmup_pairs=8, shuffle_pairs=0, validation_pairs=8
    )
    recipe = replace(recipe, scenes={"room": 1})  # so few pairs teach only one kind
    module, data = LepardModule(TINY, recipe), LepardData(recipe, batch_size=2)
    trainer = lightning.Trainer(max_steps=40, accelerator="cpu", default_root_dir=tmp_path, logger=False)
    before = trainer.validate(module, datamodule=data)[0]
    seed_before = data.train_dataloader().dataset.seed
    trainer.fit(module, datamodule=data)
    assert trainer.validate(module, datamodule=data)[0]["val/first_loss"] < 0.97 * before["val/first_loss"]
    assert data.train_dataloader().dataset.seed != seed_before


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "bad.ckpt").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(o3d_lepard.ModelError, match="not a checkpoint of plain tensors"):
        load_checkpoint(tmp_path / "bad.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ratee = 1", "ratee"),
        ("batch = 0", "batch"),
        ("batch = 2.5", "batch"),
        ("scenes = {cave = 1}", "cave"),
        ("method = 'icp'", "method"),
        ("variations = 2", "lepard has no setting"),
        ("[", "line|end"),
    ],
)
def test_bad_recipes_are_named(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(o3d_lepard.InputError, match=cause):
        Recipe.load(tmp_path / "bad.toml")


def test_training_and_export_need_no_open3d():
    blocked = "import sys; sys.modules.update(open3d=None, small_gicp=None)"
    imports = "import o3d_lepard.cli, o3d_lepard.lightning_modules.training, o3d_lepard.exports.finishing"
    subprocess.run([sys.executable, "-c", f"{blocked}; {imports}"], check=True)


def test_the_verdicts_fit_recovers_known_weights(rng):
    contests = []
    for support in rng.normal(size=(3000, 3)):
        winner = rng.gumbel([0, *(2 * support - 1)]).argmax()
        contests.append(
            Contest([{"constant": 1, "support": s} for s in support], [winner == k for k in (1, 2, 3)])
        )
    assert fit_verdict(contests) == pytest.approx({"constant": -1, "support": 2}, abs=0.15)


@pytest.mark.parametrize("path", [SHIPPED_LEPARD, SHIPPED_POINTDSC])
def test_calibration_rewrites_only_the_verdict(tmp_path, path):
    shipped = ModelFile.read(path)
    shipped.write(tmp_path / "model.zip")
    calibrate(tmp_path / "model.zip", 8)
    model = ModelFile.read(tmp_path / "model.zip")
    assert model.card.verdict != shipped.card.verdict
    assert model.card.verdict.keys() == shipped.card.verdict.keys()
    assert replace(model, card=replace(model.card, verdict=shipped.card.verdict)) == shipped
