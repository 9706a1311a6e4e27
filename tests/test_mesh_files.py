import numpy as np
import open3d as o3d
import pytest
import trimesh
from helpers import cad_model, gap

import o3d_lepard
from o3d_lepard.files import moved_scan, read_scan, write_scan
from o3d_lepard.poses import make_pose, move, random_rotation


def area(scan):
    return trimesh.Trimesh(scan.points, scan.triangles, process=False).area


@pytest.mark.parametrize(
    ("name", "as_text"),
    [("a.ply", False), ("a.ply", True), ("a.STL", False), ("a.obj", True), ("a.off", True), ("a.glb", False)],
)
def test_meshes_are_read_with_their_faces_or_refused(tmp_path, name, as_text):
    mesh, path = cad_model().compute_triangle_normals(), tmp_path / name
    o3d.io.write_triangle_mesh(path, mesh, write_ascii=as_text)
    assert area(read_scan(path)) == pytest.approx(mesh.get_surface_area())
    if name != "a.obj":  # it has no header to hold it to
        path.write_bytes(path.read_bytes()[:-70])
        with pytest.raises(o3d_lepard.CloudError, match=f"{name}.*cut short"):
            read_scan(path)


def test_polygons_of_mixed_sizes_and_other_elements(tmp_path):
    header = """ply
        format binary_big_endian 1.0
        element camera 1
        property float zoom
        element vertex 5
        property float x
        property float y
        property float z
        element face 3
        property uchar flag
        property list uchar ushort vertex_indices
        end_header\n"""
    numbers = np.array([7, 0, 0, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 0, 0, 2], ">f4")
    faces = [
        bytes([9, len(face)]) + np.array(face, ">u2").tobytes() for face in ([0, 1, 4], range(4), [0, 3, 4])
    ]
    (tmp_path / "a.ply").write_bytes(header.encode() + numbers.tobytes() + b"".join(faces))
    assert area(read_scan(tmp_path / "a.ply")) == pytest.approx(3)


def test_a_mesh_file_is_registered_by_its_faces_and_keeps_them(tmp_path, rng):
    mesh, pose = cad_model(), make_pose(random_rotation(rng), (1, 2, 3))
    o3d.io.write_triangle_mesh(tmp_path / "a.obj", mesh)
    o3d.utility.random.seed(0)
    scan = move(np.asarray(mesh.sample_points_uniformly(9000).points), pose)
    for given in tmp_path / "a.obj", o3d_lepard.read_cloud(tmp_path / "a.obj"):
        result = o3d_lepard.register(scan, given)
        assert gap(scan, result.transformation, np.linalg.inv(pose)) < 0.002
        assert result.fitness > 0.99
    write_scan(moved_scan(read_scan(tmp_path / "a.obj"), pose), tmp_path / "b.ply")
    written = o3d.io.read_triangle_mesh(tmp_path / "b.ply")
    assert written.get_surface_area() == pytest.approx(mesh.get_surface_area())
    np.testing.assert_allclose(written.get_max_bound(), mesh.transform(pose).get_max_bound(), atol=1e-6)


def test_a_meshs_cloud_works_in_open3d_and_keeps_the_faces(tmp_path):
    o3d.io.write_triangle_mesh(tmp_path / "a.ply", cad_model())
    moved = o3d_lepard.read_cloud(tmp_path / "a.ply").transform(make_pose(shift=(5, 0, 0)))
    assert len((moved + moved).voxel_down_sample(0.01).points) == len(cad_model().vertices)
    centres = [o3d_lepard.prepare(own).surface.centre for own in (moved, cad_model())]
    np.testing.assert_allclose(centres[0] - centres[1], (5, 0, 0), atol=1e-6)
