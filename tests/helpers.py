import subprocess
import sys

import numpy as np
import open3d as o3d


def cloud(points):
    return o3d.geometry.PointCloud(o3d.utility.Vector3dVector(np.array(points)))


def cad_model():
    mesh = o3d.geometry.TriangleMesh.create_box(3, 2, 0.3)
    for size, corner in [((0.5, 0.8, 1), (0.2, 0.1, 0.3)), ((1.2, 0.3, 0.5), (1.5, 1.4, 0.3))]:
        mesh += o3d.geometry.TriangleMesh.create_box(*size).translate(corner)
    return mesh


def gap(points, pose, other):
    """The RMS distance between where two poses put the points, by Open3D's arithmetic."""
    a, b = (np.asarray(cloud(points).transform(p).points) for p in (pose, other))
    return np.sqrt(np.square(a - b).sum(1).mean())


def command_line(*arguments):
    return [sys.executable, "-m", "o3d_lepard", *map(str, arguments)]


def run_command(*arguments, cwd=None):
    return subprocess.run(command_line(*arguments), capture_output=True, text=True, cwd=cwd, timeout=400)


def with_brief_recipe(arguments, folder):
    """A `train` command with small steps and no pool to fill, in place of its recipe."""
    method, rest = (
        ("lepard", arguments[1:]) if arguments[1].startswith("-") else (arguments[1], arguments[2:])
    )
    (folder / f"{method}.toml").write_text(
        f'method = "{method}"\nbatch = 2\nshuffle_pairs = 0\nvalidation_pairs = 1'
    )
    return ["train", f"{method}.toml", *rest, "--minutes", 0.01, "--calibrate", 2, "--test-pairs", 1]
