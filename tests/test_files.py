import numpy as np
import open3d as o3d
import pytest
from helpers import cloud

from o3d_lepard import CloudError, read_cloud
from o3d_lepard.atomic import replacing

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
    o3d.io.write_point_cloud(path, cloud(points).paint_uniform_color((1, 0, 0)), **options)
    found = read_cloud(path)
    np.testing.assert_allclose(found.points, points, atol=1e-5)
    np.testing.assert_allclose(found.colors, [(1, 0, 0)] * 500)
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


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.las", "LASF", "only .ply, .pcd and .npy"),
        ("a.ply", "", "no header"),
        ("a.ply", PLY.format(0), "no points"),
        ("a.ply", PLY.format(10**12) + "1 2 3\n", "cut short"),
        ("a.ply", PLY.format(2) + "1 2 3\n1,5 2,5 3,5\n", "1,5"),
        ("a.ply", PLY.format(2) + "1 2\n3 4\n", "lack some"),
        ("a.ply", PLY.format(1).replace("float z", "float w") + "1 2 3\n", "no x, y and z"),
        ("a.pcd", "DATA ascii\n1 2 3\n", "header is damaged"),
        ("a.npy", "", "No data"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(CloudError, match=f"{name}.*{cause}"):
        read_cloud(tmp_path / name)


def test_a_pickle_is_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(CloudError, match="allow_pickle"):
        read_cloud(tmp_path / "a.npy")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
