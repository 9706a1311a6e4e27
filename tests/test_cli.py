import json

import numpy as np
import open3d as o3d
import pytest
from helpers import cloud, run_command
from PIL import Image

from o3d_lepard.poses import move


@pytest.fixture
def folder(tmp_path, room):
    source, target, truth = room
    scan = o3d.t.geometry.PointCloud(o3d.core.Tensor(source))
    scan.point.normals = o3d.core.Tensor(np.tile(np.float32([0, 0, 1]), (len(source), 1)))
    scan.point.intensity = o3d.core.Tensor(np.arange(len(source), dtype=np.float32)[:, None])
    o3d.t.io.write_point_cloud(tmp_path / "a.ply", scan)
    o3d.io.write_point_cloud(tmp_path / "b.ply", cloud(target))
    wrong = truth.copy()
    wrong[0, 3] += 1
    pairs = [{"source": "a", "target": "b", "transform": pose.tolist()} for pose in (truth, wrong)]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    return tmp_path


def test_demo_draws_both_scans(tmp_path):
    done = run_command("demo", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Trusted" in done.stdout
    red, _, blue = np.array(Image.open(tmp_path / "o3d-lepard-demo.png"), int).T
    assert min(np.mean(red > blue + 50), np.mean(blue > red + 50)) > 0.03


def test_register_prints_json_and_writes_the_moved_source(folder, room, room_result):
    done = run_command("register", "a.ply", "b.ply", "--json", "-o", "out.ply", cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == room_result.to_dict()
    written, pose = o3d.t.io.read_point_cloud(folder / "out.ply").point, room_result.transformation
    np.testing.assert_allclose(written.positions.numpy(), move(room[0], pose))
    np.testing.assert_allclose(written.normals.numpy()[0], pose[:3, 2], atol=1e-6)
    np.testing.assert_array_equal(written.intensity.numpy()[:, 0], np.arange(len(room[0])))


def test_a_saved_pose_is_exact_and_serves_as_init(folder, room_result):
    done = run_command("register", "a.ply", "b.ply", "--pose", "pose.txt", "--picture", "a.png", cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"Overlap: {room_result.fitness:.0%}" in done.stdout
    np.testing.assert_array_equal(np.loadtxt(folder / "pose.txt"), room_result.transformation)
    assert Image.open(folder / "a.png").size == (1280, 500)
    done = run_command(
        *["register", "a.ply", "b.ply", "--json", "--init", "pose.txt", "--within", "0", "0"], cwd=folder
    )
    np.testing.assert_allclose(json.loads(done.stdout)["transformation"], room_result.transformation)


def test_show_without_a_display_is_refused(folder, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    done = run_command("register", "a.ply", "b.ply", "--show", cwd=folder)
    assert done.returncode == 2
    assert "needs a display" in done.stderr


def test_an_unsure_pose_exits_with_3(folder, rng):
    np.save(folder / "fog.npy", rng.uniform(-2, 2, (3000, 3)))
    done = run_command("register", "fog.npy", "b.ply", cwd=folder)
    assert done.returncode == 3
    assert "NOT TRUSTED" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("register none.ply b.ply", "no file none.ply"),
        ("register a.ply b.ply -o b.ply", "also an input"),
        ("register a.ply b.ply -o out.stl", "written as .ply"),
        ("register a.ply b.ply -o out.txt --pose out.txt", "two outputs"),
        ("register a.ply b.ply --picture out.jpg", "written as .png"),
        ("register a.ply b.ply --init pairs.json", "cannot read the pose pairs.json"),
        ("register a.ply b.ply -o none/out.ply", "no folder none"),
        ("register a.ply b.ply --matcher a.ply", "not an o3d-lepard model"),
        ("register a.ply b.ply --pose aligned.ply", "plain text"),
        ("merge . --matcher fpfh", 'must be "lepard"'),
        ("evaluate . --paper --effort fast", "--effort would do nothing"),
        ("evaluate . --max-shift 0", "more than 0"),
        ("evaluate none", "neither pairs.json"),
    ],
)
def test_bad_input_exits_with_2_and_changes_nothing(folder, arguments, cause):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = run_command(*arguments.split(), cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_nan_rows_are_refused_for_las_before_any_work(folder, room):
    np.save(folder / "gaps.npy", np.r_[room[0], np.full((1, 3), np.nan)])
    done = run_command("register", "gaps.npy", "b.ply", "-o", "out.las", cwd=folder)
    assert (done.returncode, done.stdout, "NaN rows" in done.stderr) == (2, "", True)


def test_a_failure_names_the_unit_and_claims_no_error(folder, room):
    np.save(folder / "mm.npy", 1000 * room[0])
    done = run_command("register", "mm.npy", "b.ply", cwd=folder)
    assert ("different units" in done.stdout, "Error:" in done.stdout) == (True, False)
    np.savetxt(folder / "pose.txt", np.eye(4))
    np.savetxt(folder / "rough.txt", np.tile(np.eye(4).ravel(), (3, 1)))
    done = run_command("merge", ".", "--init", "rough.txt", cwd=folder)
    assert "2 of 3 scans" in done.stdout
    assert "mm.npy may be in another unit" in done.stdout


def test_a_folder_without_scans_is_named(tmp_path):
    done = run_command("merge", tmp_path, "--reference", "a.ply")
    assert (done.returncode, f"{tmp_path} has fewer than two scans" in done.stderr) == (2, True)


def test_evaluate_scores_both_methods(folder):
    results = json.loads(run_command("evaluate", folder, "--json").stdout)[folder.name]
    ours = results["o3d-lepard"]
    assert (ours["recall"], ours["trusted_right"], ours["trusted_wrong"]) == (0.5, 1, 1)
    assert ours["median_shift"] < 0.01
    assert results["Open3D RANSAC"]["pairs"] == 2


def test_a_sets_name_stays_text_in_the_table(folder):
    renamed = folder.rename(folder.with_name("[bold]mine"))
    assert "[bold]mine" in run_command("evaluate", renamed, "--no-peer", "--pairs", 1).stdout
