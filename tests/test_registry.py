import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import open3d as o3d
import pytest
from helpers import gap, run_command

import o3d_lepard
from o3d_lepard import registry
from o3d_lepard.model_file import SHIPPED_DEFORMABLE
from o3d_lepard.poses import make_pose, move, random_rotation

SHIFT = make_pose(shift=(5, 0, 1))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the example package installed."""
    if not shutil.which("uv"):
        pytest.skip("uv installs the example package")
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(Path(__file__).with_name("example_plugin"), folder / "source")
    install = ["uv", "pip", "install", "--quiet", "--python", sys.executable, "--target", folder / "site"]
    subprocess.run([*install, folder / "source"], check=True)
    return folder / "site"


@pytest.mark.parametrize("estimator", ["auto", "pointdsc", "spectral", "ransac", "fgr"])
@pytest.mark.parametrize("matcher", ["lepard", "fpfh"])
def test_any_matcher_pairs_with_any_estimator(room, rng, matcher, estimator):
    o3d.utility.random.seed(0)
    scan, pose = 1000 * room[0], make_pose(random_rotation(rng), (4e6, 0, 0))
    source, target = scan[::2], move(scan[1::2], pose)
    result = o3d_lepard.register(source, target, matcher=matcher, estimator=estimator)
    assert gap(source, result.transformation, pose) < 10
    assert result.trusted


@pytest.mark.parametrize("estimator", ["auto", "ransac", "fgr"])
def test_no_estimator_gets_a_symmetric_shape_trusted(room, estimator):
    o3d.utility.random.seed(0)
    box = o3d.geometry.TriangleMesh.create_box(4, 3, 2)
    source, target = (np.array(box.sample_points_uniformly(15_000).points) for _ in range(2))
    options = {"matcher": "fpfh", "estimator": estimator, "effort": "fast"}
    assert not o3d_lepard.register(source, move(target, room[2]), **options).trusted


def test_match_takes_any_matcher(room):
    pairs, _ = o3d_lepard.match(room[0], room[0] + 1, matcher="fpfh")
    assert np.mean(pairs[:, 0] == pairs[:, 1]) > 0.8


def test_another_package_adds_its_own_and_a_broken_one_stops_no_other(site, room, monkeypatch):
    monkeypatch.syspath_prepend(site)
    assert {"nearest", "broken", "lepard", "fpfh"} <= set(registry.names("matcher"))
    source, target = room[0], move(room[0], SHIFT)
    with pytest.raises(o3d_lepard.PluginError, match=r"matcher broken.*a_module_that_is_missing"):
        o3d_lepard.register(source, target, matcher="broken")
    for matcher, estimator in [("nearest", "shift"), ("nearest", "pointdsc"), ("lepard", "shift")]:
        result = o3d_lepard.register(source, target, matcher=matcher, estimator=estimator)
        assert gap(source, result.transformation, SHIFT) < 0.005
    assert registry.resolve("estimator", "pointdsc").name == "pointdsc.zip"


def test_the_command_finds_plugins(site, room, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site))
    np.save(tmp_path / "a.npy", room[0])
    np.save(tmp_path / "b.npy", move(room[0], SHIFT))
    arguments = "register", "a.npy", "b.npy", "--json", "--matcher", "nearest", "--estimator"
    pose = json.loads(run_command(*arguments, "shift", cwd=tmp_path).stdout)["transformation"]
    assert gap(room[0], np.array(pose), SHIFT) < 0.005
    refused = run_command(*arguments, "shfit", cwd=tmp_path)
    assert refused.returncode == 2
    assert "estimators are fgr, pointdsc, ransac, shift, spectral" in refused.stderr


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"matcher": lambda *_: None}, "pairs of rows and confidences"),
        ({"matcher": lambda *_: ([[0, 10**6]], [1])}, "out of range"),
        ({"matcher": lambda *_: ([[0, 0]], [np.nan])}, "from 0 to 1"),
        ({"estimator": lambda *_: np.eye(3)}, "4 x 4"),
        ({"estimator": lambda *_: np.diag([2, 2, 2, 1])}, "scales or mirrors"),
        ({"estimator": lambda *_: SHIFT.T}, "transposed"),
    ],
)
def test_unusable_answers_are_named(room, option, cause):
    with pytest.raises(o3d_lepard.PluginError, match=cause):
        o3d_lepard.register(*room[:2], **option)


@pytest.mark.parametrize(
    "option",
    [{"matcher": lambda *_: ([], [])}, {"estimator": lambda *_: None}, {"estimator": lambda *_: np.eye(4)}],
)
def test_no_answer_or_a_wrong_one_is_not_trusted(room, option):
    assert not o3d_lepard.register(*room[:2], **option).trusted


def test_a_part_that_cannot_do_the_job_is_refused(room):
    with pytest.raises(o3d_lepard.ModelError, match="no rigid pose"):
        o3d_lepard.register(*room[:2], estimator=SHIPPED_DEFORMABLE, threads=np.int64(1))
    for matcher in "fpfh", None, print:
        with pytest.raises(o3d_lepard.ModelError, match='must be "lepard"'):
            o3d_lepard.register_many(room[:2], matcher=matcher)
