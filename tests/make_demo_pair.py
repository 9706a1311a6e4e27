"""Writes the pair that `o3d-lepard demo` aligns: two depth frames of a furnished corner."""

import numpy as np
from scipy.spatial.transform import Rotation

from o3d_lepard.demo import DEMO_FILE
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.furniture import Piece
from o3d_lepard.lightning_modules.scenes.layout import Place
from o3d_lepard.lightning_modules.scenes.sensors import Camera
from o3d_lepard.poses import make_pose, move
from o3d_lepard.voxels import thin

SEED = 4, 3  # no training stream starts with 4


def make_pair():
    dice = Dice(np.random.default_rng(SEED))
    room = Place(dice)
    room.add((0, 0, -0.1), (5.2, 3.2, 0.2))
    room.add((0, 1.6, 0.8), (5.2, 0.1, 1.6))
    room.add((-2.6, 0, 0.8), (0.1, 3.2, 1.6))
    for x, y, angle in [(-1.6, 1, np.pi), (0, 1, np.pi), (1.6, 1, np.pi), (-0.9, -0.5, 0.4), (0.9, -0.4, 2)]:
        Piece(dice).put(room.at(x, y, 0, angle))
    camera = Camera(columns=320, half_width=0.5, near=0.3, far=8, noise=0.003)
    source, target = (
        thin(camera.scan(dice, room.solids(), np.array([x, -3, 2.6]), pan, -0.6), 0.035)
        for x, pan in [(0.3, 1.4), (-0.4, 1.68)]
    )
    truth = make_pose(Rotation.from_euler("zyx", [70, -25, 20], degrees=True).as_matrix(), (1.5, -1, -0.5))
    return {
        "source": np.float32(move(source, np.linalg.inv(truth))),
        "target": np.float32(target),
        "truth": truth,
    }


if __name__ == "__main__":
    np.savez_compressed(DEMO_FILE, **make_pair())
