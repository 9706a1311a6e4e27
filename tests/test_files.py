import numpy as np
import open3d as o3d
import pytest
from helpers import cloud

from o3d_lepard import CloudError, read_cloud
from o3d_lepard.atomic import replacing
from o3d_lepard.files import moved_scan, read_scan, write_scan
from o3d_lepard.poses import make_pose, random_rotation

FORMS = [
    ("a.ply", {}),
    ("a.PLY", {"write_ascii": True}),
    ("a.pcd", {}),
    ("a.pcd", {"write_ascii": True}),
    ("a.pcd", {"compressed": True}),
]


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_reads_whole_files_and_refuses_cut_ones(tmp_path, rng, name, options, capfd):
    points, path = rng.normal(size=(500, 3)), tmp_path / name
    scan = cloud(points).paint_uniform_color((1, 0.2, 0))
    scan.normals = scan.points
    o3d.io.write_point_cloud(path, scan, **options)
    found = read_cloud(path)
    np.testing.assert_allclose(found.points, points, atol=1e-5)
    np.testing.assert_allclose(found.colors, [(1, 0.2, 0)] * 500)
    np.testing.assert_allclose(found.normals, points, atol=1e-5)
    path.write_bytes(path.read_bytes()[:-700])
    with pytest.raises(CloudError, match=f"{name}.*cut short"):
        read_cloud(path)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("name", ["a.ply", "a.npy"])
def test_map_coordinates_keep_their_precision(tmp_path, rng, name):
    points = rng.normal(5e6, 1, (50, 3))
    np.save(tmp_path / "a.npy", points)
    o3d.io.write_point_cloud(tmp_path / "a.ply", cloud(points))
    np.testing.assert_array_equal(read_cloud(tmp_path / name).points, points)


PLY = """ply
format ascii 1.0
element vertex {}
property float x
property float y
property float z
end_header
"""
FACE = "element face 1\nproperty list uchar int corners\n"
PCD = "FIELDS {}\nSIZE {}\nTYPE {}\nWIDTH 2\nHEIGHT 1\nDATA {}\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.rcp", "abc", "the supported files are"),
        ("a.las", "LASF", "cut short"),
        ("a.e57", "ASTM-E57", "cut short"),
        ("a.stl", "solid a", "cut short"),
        ("a.bin", "a" * 18, "cut short"),
        ("a.bin", "a" * 32, "no KITTI sweep"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nf 1 2 3", "damaged|vertices that it does not have"),
        ("a.ply", PLY.format(1).replace("end", f"{FACE}end") + "1 2 3\n3 0 1 2", "vertices that it does not"),
        ("a.ply", PLY.format(1).replace("end", f"{FACE}end") + "1 2 3\n3 0 0", "cut short"),
        ("a.ply", "", "is empty"),
        ("a.ply", "1 2 3", "no header"),
        ("a.ply", PLY.format(0), "no points"),
        ("a.ply", PLY.format(10**12) + "1 2 3\n", "cut short"),
        ("a.ply", PLY.format(2) + "1 2 3\n1,5 2,5 3,5\n", "1,5"),
        ("a.ply", PLY.format(2) + "1 2\n3 4\n", "names 3 columns, and its rows have 2"),
        ("a.ply", PLY.format(1) + "0 1 2 3\n", "names 3 columns, and its rows have 4"),
        ("a.ply", PLY.format(1) + "1 2 3\n4 5 6\n", "more rows"),
        ("a.ply", PLY.format(1).replace("ascii", "binary_big_endian") + 16 * "a", "4 more bytes"),
        ("a.ply", PLY.format(1).replace("float z", "list uchar int z") + "1 2 1 3\n", "the list z"),
        ("a.ply", PLY.format(1).replace("float z", "float w") + "1 2 3\n", "no x, y and z"),
        ("a.pcd", PCD.format("x y z", "4 4 4", "F F F", "binary") + 32 * "a", "8 more bytes"),
        ("a.pcd", "DATA ascii\n1 2 3\n", "header is damaged"),
        ("a.npy", "", "is empty"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(CloudError, match=f"{name}.*({cause})"):
        read_cloud(tmp_path / name)


ROWS = [(1, 2, 3), (4, 5, 6)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ply", PLY.format(2).replace("\n", "\r\n") + "1\t2\t3\r\n\r\n4 5 6\r\n\r\n"),
        ("a.ply", "\ufeff" + PLY.format(2).replace("element", "comment\nelement").upper() + "1 2 3\n4 5 6"),
        (
            "a.ply",
            PLY.format(2).replace("float x", "double x").replace("float y", "short y") + "1 2 3\n4 5 6",
        ),
        ("a.ply", PLY.format(2).replace("end", "property uchar red\nend") + "1 2 3 300\n4 5 6 -nan(ind)"),
        ("a.ply", PLY.format(2).replace("end", f"{FACE}end") + "1 2 3\n4 5 6\n2 0 1"),
        (
            "a.ply",
            PLY.format(2).replace("ascii", "binary_big_endian").replace("float z", "double z").encode()
            + np.array(ROWS, ">f4,>f4,>f8").tobytes(),
        ),
        ("a.pcd", PCD.format("x y z normal_x", "4 4 4 4", "F F F F", "ascii") + "# a scan\n1 2 3 0\n4 5 6 0"),
        (
            "a.pcd",
            PCD.format("x _ y z _", "8 1 8 4 1", "F U F F U", "binary").encode()
            + np.array([(x, 0, y, z, 0) for x, y, z in ROWS], "f8,u1,f8,f4,u1").tobytes(),
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    np.testing.assert_array_equal(read_cloud(tmp_path / name).points, ROWS)


@pytest.mark.parametrize("encoding", ["binary", "ascii"])
def test_a_moved_cloud_keeps_every_attribute(tmp_path, encoding):
    kinds = {"x": "f4", "y": "f4", "z": "f4", "ring": "u2", "label": "u4", "flag": "i1", "stamp": "u8"}
    rows = np.array([(*row, 65535, 2**32 - 1, -5, 2**60 + 1) for row in ROWS], list(kinds.items()))
    sizes, types = (" ".join(kind[k].upper() for kind in kinds.values()) for k in (1, 0))
    text = "\n".join(" ".join(map(str, row)) for row in rows.tolist()).encode()
    header = PCD.format(" ".join(kinds), sizes, types, encoding).encode()
    (tmp_path / "a.pcd").write_bytes(header + (text if encoding == "ascii" else rows.tobytes()))
    write_scan(moved_scan(read_scan(tmp_path / "a.pcd"), np.eye(4)), tmp_path / "b.ply")
    written = {name: values[0].item() for name, values in read_scan(tmp_path / "b.ply").columns.items()}
    assert (written.pop("stamp_high") << 32) + written.pop("stamp_low") == 2**60 + 1
    assert written == {"x": 1, "y": 2, "z": 3, "ring": 65535, "label": 2**32 - 1, "flag": -5}


@pytest.mark.parametrize(
    "arrange",
    [
        lambda points: np.c_[points, points[:, 0]],
        lambda points: points.reshape(5, 10, 3),
        lambda points: np.rec.fromarrays(points.T[::-1], names="Z,Y,X"),
    ],
)
def test_arrays_of_other_shapes(tmp_path, rng, arrange):
    points = rng.normal(size=(50, 3))
    np.save(tmp_path / "a.npy", arrange(points))
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.npy").points, points)


@pytest.mark.parametrize("width", [4, 5])
def test_a_sweep_is_read_with_its_own_width(tmp_path, rng, width):
    rows = np.float32(np.c_[rng.normal(0, 9, (200, 3)), rng.random(200), rng.integers(32, size=200)])
    rows[:, :width].tofile(tmp_path / "a.BIN")
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.BIN").points, rows[:, :3])
    np.float64(rows[:, :width]).tofile(tmp_path / "a.BIN")
    with pytest.raises(CloudError, match="no KITTI sweep"):
        read_cloud(tmp_path / "a.BIN")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.ply").open("w") as file:
        file.write(PLY.format(200_000_001).replace("ascii", "binary_little_endian"))
        file.truncate(13 * 200_000_001)  # a hole, which takes no space
    with pytest.raises(CloudError, match="limit is 200,000,000"):
        read_cloud(tmp_path / "a.ply")


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".las", ".laz", ".csv", ".xyz"])
def test_every_written_format_keeps_precision_and_attributes(tmp_path, rng, suffix):
    scan = o3d.t.geometry.PointCloud(o3d.core.Tensor(rng.normal(0, 9, (50, 3))))
    scan.point.colors = o3d.core.Tensor(rng.integers(256, size=(50, 3), dtype=np.uint8))
    scan.point.normals = o3d.core.Tensor(np.float32(np.eye(3)[rng.integers(3, size=50)]))
    scan.point.intensity = o3d.core.Tensor(rng.random((50, 1), np.float32))
    o3d.t.io.write_point_cloud(tmp_path / "a.ply", scan)
    pose, path = make_pose(random_rotation(rng), (4.5e5, 5.4e6, 0)), tmp_path / f"b{suffix}"
    write_scan(moved_scan(read_scan(tmp_path / "a.ply"), pose), path)
    found, wanted = read_cloud(path), scan.to_legacy().transform(pose)
    for name in ("points", "normals", "colors"):
        np.testing.assert_allclose(getattr(found, name), getattr(wanted, name), atol=1e-6, rtol=0)
    intensity = read_scan(path).columns["intensity_value" if "la" in suffix else "intensity"]
    np.testing.assert_array_equal(intensity, scan.point.intensity.numpy()[:, 0])
    if suffix in (".ply", ".pcd", ".xyz"):
        theirs = (
            o3d.io.read_point_cloud(path) if suffix == ".xyz" else o3d.t.io.read_point_cloud(path).to_legacy()
        )
        np.testing.assert_array_equal(theirs.points, found.points)


def test_a_pickle_is_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(CloudError, match="no plain array"):
        read_cloud(tmp_path / "a.npy")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
