"""Generated bodies for the tests of deformable registration."""

import numpy as np
import open3d as o3d

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.shapes.animations import SHAPES
from o3d_lepard.lightning_modules.shapes.renders import rendered_pairs


def animation(kind="person", seed=0):
    return SHAPES[kind](Dice(np.random.default_rng(seed)))


def moved_pair(kind="person", seed=0):
    """One that overlaps well, and has bent a lot."""
    dice, shape = Dice(np.random.default_rng(seed)), animation(kind, seed)
    while True:
        for pair in rendered_pairs(dice, shape):
            bend = np.linalg.norm(pair.moved - pair.source, axis=1).mean()
            if pair.overlap > 0.8 and bend > 0.1 and min(map(len, pair[:2])) > 4000:
                return pair


def mesh(vertices, triangles):
    return o3d.geometry.TriangleMesh(
        o3d.utility.Vector3dVector(vertices), o3d.utility.Vector3iVector(triangles)
    )


def write_frames(folder, shape):
    folder.mkdir(parents=True)
    for index, vertices in enumerate(shape.frames):
        o3d.io.write_triangle_mesh(folder / f"frame{index}.ply", mesh(vertices, shape.triangles))
