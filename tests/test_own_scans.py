import json
import re
import shlex
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import open3d as o3d
import pytest
from helpers import cad_model, cloud, gap, run_command, with_brief_recipe
from paper_folders import write_log
from scipy.spatial.transform import Rotation

import o3d_lepard
from o3d_lepard.exports.finishing import Comparison
from o3d_lepard.lightning_modules.own_scans import open_folder
from o3d_lepard.model_file import SHIPPED_LEPARD, SHIPPED_POINTDSC, ModelFile
from o3d_lepard.poses import make_pose, move, random_rotation

PAGE = (Path(__file__).parent.parent / "docs/retraining.md").read_text()


@pytest.fixture
def poses(tmp_path, room, rng):
    """Of twelve scans in scans/, each into the common frame."""
    (tmp_path / "scans").mkdir()
    poses = [make_pose(random_rotation(rng), rng.normal(0, 3, 3)) for _ in range(12)]
    for index, pose in enumerate(poses):
        points = rng.permutation(room[1] if index % 2 else move(room[0], room[2]))[:9000]
        np.save(tmp_path / f"scans/scan{index}.npy", move(points, np.linalg.inv(pose)))
    return poses


def write_pairs(folder, poses):
    steps = [(a, a + 1, np.linalg.inv(poses[a + 1]) @ poses[a]) for a in range(len(poses) - 1)]
    entries = [
        {"source": f"scan{a}", "target": f"scan{b}", "transform": pose.tolist()} for a, b, pose in steps
    ]
    (folder / "pairs.json").write_text(json.dumps(entries))


def write_tum(folder, poses):
    rows = [[k, *pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()] for k, pose in enumerate(poses)]
    np.savetxt(folder / "trajectory.txt", rows, header="timestamp tx ty tz qx qy qz qw")


WRITERS = {
    "pairs": write_pairs,
    "log": lambda folder, poses: write_log(folder / "a.log", {(k, k): pose for k, pose in enumerate(poses)}),
    "kitti": lambda folder, poses: np.savetxt(folder / "poses.txt", [pose[:3].ravel() for pose in poses]),
    "tum": write_tum,
    "none": lambda folder, poses: (folder / "README.txt").write_text("My scans"),
}


@pytest.mark.parametrize("form", WRITERS)
def test_each_kind_of_folder_gives_aligned_pairs_and_keeps_scans_apart(tmp_path, poses, rng, form):
    WRITERS[form](tmp_path / "scans", poses)
    training, held_out, _ = open_folder(tmp_path / "scans")
    used = {*training.scans, *(path for pair in training.pairs for path in pair[:2])}
    assert used == {tmp_path / f"scans/scan{index}.npy" for index in range(10)}
    for source, target, *_ in [*islice(training(rng), 3), *islice(held_out(rng), 2)]:
        gaps = np.asarray(cloud(source).compute_point_cloud_distance(cloud(target)))
        assert np.mean(gaps < 0.1) > 0.1
        assert np.mean(gaps == 0) == 0 or form != "none"


def test_meshes_are_seen_by_their_faces(tmp_path, rng):
    for name in "a.obj", "b.ply":
        o3d.io.write_triangle_mesh(tmp_path / name, cad_model())
    assert len(next(open_folder(tmp_path).training(rng)).source) > 1000


def inverted(folder, poses):
    entries = json.loads((folder / "pairs.json").read_text())
    entries[3]["transform"] = np.linalg.inv(entries[3]["transform"]).tolist()
    (folder / "pairs.json").write_text(json.dumps(entries))


@pytest.mark.parametrize(
    ("form", "spoil", "cause"),
    [
        ("pairs", inverted, "1 of the 11 pairs.*\n.*scan3.npy and scan4.npy.*other way round"),
        (
            "pairs",
            lambda f, p: write_pairs(f, [make_pose(shift=99) @ p[0], *p[1:]]),
            "scan1.npy have no overlap",
        ),
        ("pairs", lambda f, p: (f / "scan5.npy").unlink(), "scan5.*missing"),
        ("tum", lambda f, p: write_tum(f, np.linalg.inv(p)), "other way round"),
        ("tum", lambda f, p: (f / "scan5.npy").unlink(), "12 poses, and its folder has 11 scans"),
        ("none", lambda f, p: np.save(f / "scan5.npy", np.eye(3)), "scan5.npy: it has 3 distinct points"),
    ],
)
def test_faults_in_the_data_are_named(tmp_path, poses, form, spoil, cause):
    WRITERS[form](tmp_path / "scans", poses)
    spoil(tmp_path / "scans", poses)
    with pytest.raises(o3d_lepard.InputError, match=cause):
        open_folder(tmp_path / "scans")


def test_a_worse_model_is_called_so():
    assert "WORSE" in str(Comparison(100, 60, 55))
    assert "better: it has 50% fewer failures" in str(Comparison(100, 60, 80))


def test_the_manuals_commands_run_on_two_processes(tmp_path, poses, room, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name, points in {"a.ply": room[0], "b.ply": room[1]}.items():
        o3d.io.write_point_cloud(tmp_path / name, cloud(points))
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        _, *arguments = shlex.split(line, comments=True)
        if arguments[0] == "train":
            processes = 1 if "pointdsc" in arguments else 2
            arguments = [*with_brief_recipe(arguments, tmp_path), "--processes", processes, "--device", "cpu"]
        done = run_command(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert ("% before" in done.stdout) == (arguments[0] == "train")
    for name, shipped in {"mine.zip": SHIPPED_LEPARD, "my-estimator.zip": SHIPPED_POINTDSC}.items():
        new, old = ModelFile.read(tmp_path / name), ModelFile.read(shipped)
        assert new.weights != old.weights
        assert new.card.verdict != old.card.verdict
        assert new.card.lineage[:-1] == old.card.lineage


def test_the_manuals_python_runs(tmp_path, poses, room, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (block,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(
        block.replace("4000", "4")
        .replace("calibration_pairs=200", "calibration_pairs=0")
        .replace("=100", "=1"),
        {},
    )
    result = o3d_lepard.register(*room[:2], matcher="mine.zip")
    assert gap(room[0], result.transformation, room[2]) < 0.01
