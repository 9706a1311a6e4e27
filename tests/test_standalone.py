"""The self-contained graphs, from Python and from the C++ host."""

import json
import subprocess
import sys

import cpp_host
import numpy as np
import onnx
import pytest
from helpers import gap, run_command

import o3d_lepard
from o3d_lepard.evaluation import datasets
from o3d_lepard.evaluation.known_pairs import load_pair
from o3d_lepard.exports.standalone.writing import write_standalone
from o3d_lepard.model_file import SHIPPED
from o3d_lepard.poses import make_pose, move, random_rotation
from o3d_lepard.runtime import ort

# Arithmetic on shapes, which ONNX Runtime keeps on the CPU by choice.
SHAPE_OPERATORS = {"Add", "Cast", "Concat", "Gather", "Mul", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
MAP = np.array([500_000.0, 5_400_000.0, 300.0])


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """Each is written when it is first asked for. PointDSC's takes two sets of matches at once."""
    folder = tmp_path_factory.mktemp("graphs")

    def graph(name):
        if not (path := folder / f"{name}.onnx").exists():
            write_standalone(SHIPPED[name], path, batch=2 if name == "pointdsc" else None)
        return path

    return graph


@pytest.fixture(scope="module")
def session(graphs):
    return ort.InferenceSession(graphs("lepard"), providers=["CPUExecutionProvider"])


def built_example(device, tmp_path_factory):
    if not cpp_host.runtime_folder(device).is_dir():
        pytest.skip(f"needs ONNX Runtime's {device} build for C++, which ./run installs with micromamba")
    return cpp_host.build_example(tmp_path_factory.mktemp("example"), device)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return built_example("cpu", tmp_path_factory)


def run(session, source, target):
    outputs = session.run(None, {"source": np.float32(source), "target": np.float32(target)})
    return dict(zip((own.name for own in session.get_outputs()), outputs, strict=True))


def test_raw_points_give_the_pose_and_matches(session, room):
    source, target, truth = room
    found = run(session, source, target)
    assert found["trusted"]
    assert gap(source, np.float64(found["transformation"]), truth) < 0.02
    misses = np.linalg.norm(move(found["source_matches"], truth) - found["target_matches"], axis=1)
    assert np.average(misses < 0.3, weights=found["match_confidences"]) > 0.8


def test_unit_order_rotation_and_junk_rows_change_nothing(session, room, rng):
    source, target, truth = room
    turn = make_pose(random_rotation(rng), [4, -9, 2])
    junk = np.r_[np.full((9000, 3), np.nan), np.zeros((20_000, 3)), rng.normal(0, 50, (300, 3)), [[1e30] * 3]]
    given = rng.permutation(np.r_[move(source, turn), junk])
    found = run(session, 1000 * given, 1000 * target)
    pose = np.float64(found["transformation"])
    pose[:3, 3] /= 1000
    assert found["trusted"]
    assert gap(source, pose @ turn, truth) < 0.02


def test_what_has_no_pose_is_not_trusted(session, room, rng):
    plane, ball = rng.random((2, 9000, 3)) * (3, 2, 0.003), rng.normal(size=(2, 9000, 3))
    ball /= np.linalg.norm(ball, axis=2, keepdims=True)
    unusable = np.zeros((1, 3)), np.ones((500, 3)), np.full((500, 3), np.nan), room[0][:20]
    for source, target in plane, ball, (1e-4 * room[0], room[1]), *((own, room[1]) for own in unusable):
        found = run(session, source, target)
        assert found["confidence"] <= 0.5
        assert not found["trusted"]
        assert np.isfinite(found["transformation"]).all()


def test_the_file_describes_itself(graphs):
    model = onnx.load(graphs("lepard"))
    metadata = {own.key: own.value for own in model.metadata_props}
    assert (metadata["o3d_lepard.format_version"], metadata["o3d_lepard.kind"]) == ("1", "registration")
    assert [own["method"] for own in json.loads(metadata["o3d_lepard.models"])] == ["lepard", "pointdsc"]
    assert (model.ir_version, [own.version for own in model.opset_import]) == (10, [18])
    assert b"site-packages" not in graphs("lepard").read_bytes()


@pytest.mark.skipif(
    "CUDAExecutionProvider" not in ort.get_available_providers(), reason="needs the GPU build"
)
@pytest.mark.parametrize("name", SHIPPED)
def test_cuda_has_a_kernel_for_each_operator_and_can_replay_them(graphs, name):
    command = [sys.executable, cpp_host.ROOT / "tests" / "cuda_placement.py", graphs(name), "--replay"]
    placed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    on_cpu = placed.get("CPUExecutionProvider", {})
    assert on_cpu.keys() <= SHAPE_OPERATORS
    assert sum(on_cpu.values()) < 50 < sum(placed["CUDAExecutionProvider"].values())


def test_the_deformable_matcher_follows_a_bend(graphs, room):
    def bent(points):
        return points + 0.03 * (points - room[1].mean(0))[:, [1, 2, 0]] ** 2

    session = ort.InferenceSession(graphs("deformable"), providers=["CPUExecutionProvider"])
    found = run(session, room[1][::2], bent(room[1][1::2]))
    misses = np.linalg.norm(bent(found["source_matches"]) - found["target_matches"], axis=1)
    assert np.average(misses < 0.2, weights=found["match_confidences"]) > 0.8


def test_the_host_agrees_with_python_on_real_pairs(example, graphs, scans):
    folders = {"3dmatch": "3DMatch", "kitti": "kitti", "dragon": "dragon"}
    pairs = [load_pair(datasets.find_sets(scans / own)[name][0]) for own, name in folders.items()]
    printed = cpp_host.run_example(example, graphs("lepard"), [(own.source, own.target) for own in pairs])
    for pair, line in zip(pairs, printed, strict=True):
        expected = o3d_lepard.register(pair.source, pair.target)
        assert gap(pair.source, line["transformation"], expected.transformation) < expected.voxel_size / 5


def test_the_host_keeps_map_coordinates_exact(example, graphs, room):
    source, target, truth = room
    given = np.r_[source + MAP, np.full((9, 3), np.nan)]
    (line,) = cpp_host.run_example(example, graphs("lepard"), [(given, target + MAP)], "auto")
    assert (line["trusted"], line["device"], line["matches"]) == (True, "cpu", 192)
    assert (
        gap(source + MAP, line["transformation"], make_pose(shift=MAP) @ truth @ make_pose(shift=-MAP)) < 0.02
    )


def test_the_host_estimates_from_batches_of_matches(example, graphs, room, rng):
    def matches(count, right):
        source = rng.permutation(room[0])[:count]
        return source, np.r_[move(source[:right], room[2]), rng.choice(room[1], count - right)]

    sizes = (2000, 100), (12, 8), (3, 3), (3, 3), (12_000, 600)
    options = "--inlier-distance", "0.05"
    printed = cpp_host.run_example(
        example, graphs("pointdsc"), [matches(*own) for own in sizes], "cpu", options
    )
    for line, (_, right) in zip(printed, sizes, strict=True):
        assert gap(room[0], line["transformation"], room[2]) < 0.01
        assert right < 5 or line["inliers"] == pytest.approx(right, rel=0.05)


@pytest.mark.parametrize(
    ("source", "device", "distance", "cause"),
    [
        (np.eye(3)[:2], "cpu", "1", "2 matches are finite at both ends, and a pose needs 3"),
        (np.ones((2, 3)) * np.nan, "cpu", "1", "0 matches are finite"),
        (np.eye(3), "cpu", "1", "the same number of rows"),
        (np.eye(3)[:2], "cpu", "0", "needs a positive inlier distance"),
        (np.eye(3)[:2], "cuda", "1", "CUDA does not work here: ."),
    ],
)
def test_the_host_names_bad_input(example, graphs, source, device, distance, cause):
    with pytest.raises(RuntimeError, match=f"status 2: error: .*{cause}"):
        cpp_host.run_example(
            example, graphs("pointdsc"), [(source, np.eye(3)[:2])], device, ["--inlier-distance", distance]
        )


def test_the_host_names_a_cloud_that_is_too_small(example, graphs, room):
    with pytest.raises(RuntimeError, match="the target has 20 finite points, and needs 32"):
        cpp_host.run_example(example, graphs("lepard"), [(room[0], room[1][:20])])


def test_the_host_names_a_wrong_file(example, tmp_path):
    for path, cause in (tmp_path / "none.onnx", "there is no graph file"), (SHIPPED["lepard"], "cannot load"):
        with pytest.raises(RuntimeError, match=cause):
            cpp_host.run_example(example, path, [(np.eye(3), np.eye(3))], "auto")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["last.ckpt", "-o", "a.onnx"], "first run"), (["none.zip", "-o", "a.onnx"], "there is no model file")],
)
def test_export_names_bad_arguments(arguments, cause, tmp_path):
    done = run_command("export", *arguments, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.gpu
def test_cuda_gives_the_cpus_poses_and_replays_on_new_input(graphs, room, rng, tmp_path_factory):
    example = built_example("cuda", tmp_path_factory)
    sources = [move(room[0][::step], make_pose(random_rotation(rng))) for step in (1, 1, 3, 1, 3)]
    pairs = [(own, room[1][:: len(room[0]) // len(own)]) for own in sources]
    on_gpu, on_cpu = (cpp_host.run_example(example, graphs("lepard"), pairs, own) for own in ("cuda", "cpu"))
    for source, own, other in zip(sources, on_gpu, on_cpu, strict=True):
        assert (own["device"], own["trusted"]) == ("cuda", True)
        assert gap(source, own["transformation"], other["transformation"]) < 0.01
