import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import open3d as o3d
import pytest
from distributed import Client, LocalCluster
from helpers import cloud, gap, run_command
from numpy.testing import assert_allclose, assert_array_equal
from paper_folders import write_log
from walks import walk

from o3d_lepard import InputError, register_many
from o3d_lepard.plugins.multiway.evaluation import trajectory_error
from o3d_lepard.plugins.multiway.scans import load_pieces
from o3d_lepard.plugins.multiway.sight import trespass
from o3d_lepard.pose_file import read_rough_poses, write_trajectory
from o3d_lepard.poses import make_pose, move, random_rotation


@pytest.fixture(scope="module")
def hall():
    """Five scans, shuffled and posed at random, and their true poses."""
    rng, (scans, poses) = np.random.default_rng(0), walk(5)
    starts = [make_pose(random_rotation(rng), rng.normal(0, 5, 3)) for _ in scans]
    order = rng.permutation(5)
    return [move(scans[k], starts[k]) for k in order], [poses[k] @ np.linalg.inv(starts[k]) for k in order]


@pytest.fixture(scope="module")
def merged(hall):
    return register_many(hall[0])


def worst_gap(scans, found, true):
    frame = found[0] @ np.linalg.inv(true[0])
    return max(gap(scan, own, frame @ other) for scan, own, other in zip(scans, found, true, strict=True))


class Counting(ThreadPoolExecutor):
    def __init__(self, limit=np.inf):
        super().__init__(1)
        self.done, self.limit = 0, limit

    def submit(self, function, *arguments):
        def counted():
            if self.done >= self.limit:
                raise KeyboardInterrupt
            self.done += 1
            return function(*arguments)

        return super().submit(counted)


def test_shuffled_scans_come_into_one_frame(hall, merged):
    assert (merged.trusted, merged.groups, merged.unplaced) == (True, [[0, 1, 2, 3, 4]], [])
    assert_allclose(merged.poses[0], np.eye(4), atol=1e-9)
    assert worst_gap(hall[0], merged.poses, hall[1]) < 0.05


def test_open3d_finds_the_pose_graph_at_rest(hall, merged):
    graph, methods = merged.pose_graph, o3d.pipelines.registration
    assert len(graph.edges) > len(graph.nodes) == 5
    criteria, option = methods.GlobalOptimizationConvergenceCriteria(), methods.GlobalOptimizationOption(0.05)
    methods.global_optimization(graph, methods.GlobalOptimizationLevenbergMarquardt(), criteria, option)
    assert worst_gap(hall[0], [node.pose for node in graph.nodes], merged.poses) < 0.01


def test_millimetres_at_map_coordinates_with_a_reference(hall, merged):
    offset = np.array([5e8, 5.4e9, 3e5])
    scans = [1000 * scan + offset for scan in hall[0]]
    poses = register_many(scans, reference=3).poses
    assert_allclose(poses[3], np.eye(4), atol=1e-5)
    for scan, own, given, pose in zip(scans, poses, hall[0], merged.poses, strict=True):
        expected = 1000 * move(given, np.linalg.inv(merged.poses[3]) @ pose) + offset
        assert np.linalg.norm(move(scan, own) - expected, axis=1).mean() < 20


def test_another_place_is_another_group_and_a_stranger_gets_no_pose(hall, room, rng):
    result = register_many([room[0], *hall[0][:4], rng.normal(size=(300, 3)), room[1]])
    assert (result.trusted, result.groups, result.unplaced) == (False, [[1, 2, 3, 4], [0, 6]], [5])
    assert [pose is None for pose in result.poses] == [True, *[False] * 4, True, True]
    assert gap(room[0], np.linalg.inv(result.group_poses[6]) @ result.group_poses[0], room[2]) < 0.02


def test_a_wrong_join_puts_surfaces_where_the_others_saw_none(hall):
    pieces = load_pieces(hall[0], 1)
    poses = [
        own @ make_pose(shift=piece.cloud.surface.centre) for own, piece in zip(hall[1], pieces, strict=True)
    ]

    def found(shift):
        return trespass(
            pieces, dict(enumerate(poses[:3])), {k: make_pose(shift=shift) @ poses[k] for k in (3, 4)}, 0.2
        )

    assert found((0, 0, 0)) < 0.05
    assert min(found((-0.8, 0, 0)), found((0, 0, 0.6))) > 0.1


def test_a_dask_cluster_gives_the_same_poses(hall, merged):
    cluster = LocalCluster(n_workers=1, threads_per_worker=2, dashboard_address=None, host="127.0.0.1")
    with cluster, Client(cluster) as client:
        assert_allclose(register_many(hall[0], executor=client.get_executor()).poses, merged.poses, atol=1e-9)


def test_a_stopped_run_goes_on_without_redoing_pairs(hall, merged, tmp_path):
    runs = Counting(6), Counting(), Counting()
    with pytest.raises(KeyboardInterrupt):
        register_many(hall[0], executor=runs[0], progress_file=tmp_path / "progress")
    assert_array_equal(
        register_many(hall[0], executor=runs[1], progress_file=tmp_path / "progress").poses, merged.poses
    )
    register_many(hall[0], executor=runs[2])
    assert runs[1].done == runs[2].done - 6


def test_bad_input_is_named_before_any_pair_runs(hall, tmp_path):
    (tmp_path / "broken.ply").write_text("ply\n")
    (tmp_path / "notes.txt").write_text("my notes")
    cases = [
        ({"clouds": [*hall[0], tmp_path / "broken.ply"]}, "broken.ply"),
        ({"clouds": hall[0][:1]}, "from 2 to"),
        ({"clouds": tmp_path}, "a list of scans"),
        ({"reference": 5}, "reference must be"),
        ({"init": [np.eye(4)]}, "1 poses for 5 scans"),
        ({"progress_file": tmp_path / "notes.txt"}, "cannot keep the progress"),
    ]
    for arguments, cause in cases:
        with pytest.raises(InputError, match=cause):
            register_many(**{"clouds": hall[0], "executor": Counting(0)} | arguments)
    assert (tmp_path / "notes.txt").read_text() == "my notes"


def test_the_trajectory_error_ignores_the_frame(rng):
    true = [make_pose(shift=own) for own in [(0, 0, 0), (4, 0, 0), (4, 4, 0), (0, 4, 0)]]
    twisted = [make_pose(shift=(0, 0, 0.1 * (-1) ** k)) @ own for k, own in enumerate(true)]
    frame = make_pose(random_rotation(rng), [7, 8, 9])
    assert trajectory_error([frame @ own for own in twisted], true) == pytest.approx(0.1)


def test_the_manuals_command_and_code_write_what_open3d_reads(hall, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for index, scan in enumerate(hall[0]):
        o3d.io.write_point_cloud(f"scans/scan{index}.ply", cloud(scan).paint_uniform_color((index / 5, 0, 1)))
    manual = (Path(__file__).parents[1] / "docs" / "merging.md").read_text()
    done = run_command(*re.search(r"```sh\no3d-lepard (.*)", manual)[1].split(), "--json")
    assert done.returncode == 0, done.stderr
    poses = np.array(json.loads(done.stdout)["poses"])
    assert worst_gap(hall[0], poses, hall[1]) < 0.05
    whole = o3d.io.read_point_cloud("merged.ply")
    assert_allclose(whole.points, np.concatenate(list(map(move, hall[0], poses, strict=True))), atol=1e-5)
    assert_allclose(np.unique(np.asarray(whole.colors)[:, 0]), np.arange(5) / 5, atol=0.01)
    assert_allclose([node.pose for node in o3d.io.read_pose_graph("graph.json").nodes], poses, atol=1e-6)
    cameras = o3d.io.read_pinhole_camera_trajectory("poses.log").parameters
    assert_allclose([np.linalg.inv(own.extrinsic) for own in cameras], poses, atol=1e-6)
    assert {own.name for own in tmp_path.iterdir()} == {
        "scans",
        "merged.ply",
        "graph.json",
        "poses.log",
        "model.png",
    }
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], found := {})
    assert_allclose(found["result"].poses, poses, atol=1e-7)


def test_a_log_with_a_gap_serves_as_init_and_a_stranded_reference_writes_nothing(hall, rng, tmp_path):
    (tmp_path / "scans").mkdir()
    for index, scan in enumerate([rng.normal(size=(300, 3)), *hall[0][:2]]):
        np.save(tmp_path / "scans" / f"{index}.npy", scan)
    write_trajectory({2: hall[1][1], 1: hall[1][0]}, 3, tmp_path / "rough.log")
    assert read_rough_poses(tmp_path / "rough.log", 3)[0] is None
    assert_allclose(read_rough_poses(tmp_path / "rough.log", 3)[1:], hall[1][:2])
    done = run_command(
        "merge", "scans", "--init", "rough.log", "--reference", "0.npy", "-o", "a.ply", cwd=tmp_path
    )
    assert (done.returncode, "choose another" in done.stdout) == (3, True)
    assert {own.name for own in tmp_path.iterdir()} == {"scans", "rough.log"}
    assert register_many(sorted((tmp_path / "scans").iterdir()), reference=0).poses == [None] * 3


@pytest.mark.parametrize("first", [0, -1])
def test_both_of_redwoods_numberings_name_the_same_scans(first, tmp_path):
    write_log(tmp_path / "a.log", {(k + first, k): make_pose(shift=k) for k in range(3)})
    assert [pose[0, 3] for pose in read_rough_poses(tmp_path / "a.log", 3)] == [0, 1, 2]


@pytest.mark.parametrize("pairs", [[(0, 1), (1, 2)], [(0, 1), (0, 2), (1, 2)]])
def test_a_log_of_pairs_is_no_trajectory(pairs, tmp_path):
    write_log(tmp_path / "a.log", dict.fromkeys(pairs, np.eye(4)))
    with pytest.raises(InputError, match="between pairs"):
        read_rough_poses(tmp_path / "a.log", 3)
