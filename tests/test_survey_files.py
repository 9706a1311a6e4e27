import laspy
import numpy as np
import open3d as o3d
import pye57
import pytest
from helpers import run_command
from laspy.vlrs.known import WktCoordinateSystemVlr
from scipy.spatial.transform import Rotation

from o3d_lepard import CloudError, InputError, read_cloud
from o3d_lepard.files import moved_scan, read_scan, write_scan
from o3d_lepard.files.columns import Scan

SITE = np.array([4.5e5, 5.4e6, 300])


def write_las(path, points, system=None):
    header = laspy.LasHeader(version="1.4", point_format=7)
    header.scales, header.offsets = np.full(3, 1e-4), points[0].round()
    header.add_extra_dim(laspy.ExtraBytesParams("echo width", "f4"))
    if system:
        header.vlrs.append(WktCoordinateSystemVlr(system))
    las, numbers = laspy.LasData(header), np.arange(len(points))
    las.x, las.y, las.z = points.T
    las.red, las.classification, las.return_number = numbers % 65536, numbers % 20, numbers % 4
    las.gps_time, las["echo width"] = 1e9 + numbers / 7, numbers / 3
    las.write(path)
    return las


@pytest.mark.parametrize("name", ["a.las", "a.LAZ"])
def test_las_is_read_whole_or_refused(tmp_path, rng, name):
    points, path = rng.normal(SITE, 5, (3000, 3)), tmp_path / name
    write_las(path, points)
    np.testing.assert_allclose(read_cloud(path).points, points, atol=1e-4, rtol=0)
    whole = path.read_bytes()
    for damaged in whole[:-4000], whole[:247] + (190_000_000).to_bytes(8, "little") + whole[255:]:
        path.write_bytes(damaged)
        with pytest.raises(CloudError, match=f"{name}.*cut short"):
            read_cloud(path)


@pytest.mark.parametrize(("system", "wanted"), [(None, 'LOCAL_CS["a"]'), ('LOCAL_CS["b"]', 'LOCAL_CS["b"]')])
def test_a_moved_las_keeps_its_attributes_and_a_true_coordinate_system(tmp_path, room, system, wanted):
    source, target, truth = room
    given = write_las(tmp_path / "a.las", source, 'LOCAL_CS["a"]')
    write_las(tmp_path / "b.las", target + SITE, system)
    assert run_command("register", "a.las", "b.las", "-o", "c.laz", cwd=tmp_path).returncode == 0
    moved = laspy.read(tmp_path / "c.laz")
    assert moved.header.are_points_compressed
    assert [record.string for record in moved.vlrs.get("WktCoordinateSystemVlr")] == [wanted]
    np.testing.assert_allclose(moved.xyz, source @ truth[:3, :3].T + truth[:3, 3] + SITE, atol=0.02, rtol=0)
    np.testing.assert_array_equal(moved.header.scales, given.header.scales)
    for name in list(given.point_format.dimension_names)[3:]:
        np.testing.assert_array_equal(moved[name], given[name])


def test_a_las_header_that_promises_too_little_is_refused(tmp_path, rng):
    write_las(path := tmp_path / "a.las", rng.normal(size=(300, 3)))
    path.write_bytes((whole := path.read_bytes())[:247] + (100).to_bytes(8, "little") + whole[255:])
    with pytest.raises(CloudError, match="promises 100 points, and it holds 300"):
        read_cloud(path)


@pytest.mark.parametrize("name", ["b.ply", "b.pcd"])
def test_deep_colours_stay_whole_and_open3d_gets_bytes(tmp_path, rng, name):
    las = write_las(tmp_path / "a.las", rng.normal(size=(3000, 3)))
    write_scan(moved_scan(read_scan(tmp_path / "a.las"), np.eye(4)), tmp_path / name)
    colours = o3d.t.io.read_point_cloud(tmp_path / name).point.colors.numpy()
    np.testing.assert_allclose(colours[:, 0], las.red / 257, atol=0.5)
    np.testing.assert_array_equal(read_scan(tmp_path / name).columns["red_value"], las.red)


def test_nan_rows_are_never_written_as_points(tmp_path):
    with pytest.raises(InputError, match="NaN"):
        write_scan(
            moved_scan(Scan(dict.fromkeys("xyz", np.array([1, np.nan]))), np.eye(4)), tmp_path / "a.las"
        )
    assert not list(tmp_path.iterdir())


def test_e57_scans_are_placed_by_their_poses(tmp_path, rng):
    path, turns = tmp_path / "site.e57", Rotation.random(2, rng)
    scans = np.float64(rng.normal(size=(2, 400, 3)).astype("f4"))
    with pye57.E57(str(path), "w") as file:
        for points, turn in zip(scans, turns, strict=True):
            fields = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), points.T.copy(), strict=True))
            fields |= {f"color{name}": np.full(400, 51, "u1") for name in ("Red", "Green", "Blue")}
            fields["cartesianInvalidState"] = np.int8(np.arange(400) < 10)
            file.write_scan_raw(fields, rotation=turn.as_quat(scalar_first=True), translation=SITE)
    wanted = [turn.apply(points[10:]) + SITE for points, turn in zip(scans, turns, strict=True)]
    np.testing.assert_allclose(read_cloud(path).points, np.concatenate(wanted), atol=1e-6, rtol=0)
    np.testing.assert_allclose(read_cloud(path).colors, 0.2)
    np.testing.assert_array_equal(read_scan(path).columns["scan"], np.repeat([1, 2], 390))
    np.testing.assert_allclose(read_cloud(f"{path}#2").points, wanted[1], atol=1e-6, rtol=0)
    with pytest.raises(CloudError, match="no scan 3"):
        read_cloud(f"{path}#3")
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(CloudError, match=r"site.e57.*cut short"):
        read_cloud(path)
