"""Generated scans along a path, for the tests and the benchmark of merging."""

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.furniture import Piece
from o3d_lepard.lightning_modules.scenes.layout import Place, yaw
from o3d_lepard.lightning_modules.scenes.sensors import Camera
from o3d_lepard.lightning_modules.scenes.wear import worn
from o3d_lepard.poses import make_pose, move

STEP = 0.7  # metres between scans
CAMERA = Camera(columns=130, half_width=0.7, near=0.4, far=4.5, noise=0.004)


def walk(count, seed=0, loop=False):
    """Scans of the furniture beside a path, each in its camera's frame, and their true poses."""
    dice = Dice(np.random.default_rng(seed))
    radius = count * STEP / (2 * np.pi) if loop else 1000.0
    hall = Place(dice)
    hall.add((0, 0, -0.1), (4 * radius + 20, 4 * radius + 20, 0.2))
    for angle in np.arange(0 if loop else -3, count * STEP * (1 + 2.4 / radius) + 3 * (not loop), 0.8):
        angle, away = angle / (radius + 2.4), radius + dice.between(1.8, 3)
        Piece(dice).put(hall.at(away * np.cos(angle), away * np.sin(angle), 0, dice.angle()))
    solids, scans, poses = hall.solids(), [], []
    for angle in np.arange(count) * STEP / radius:
        eye, pan = np.r_[radius * np.cos(angle), radius * np.sin(angle), 1.6], angle + dice.normal(0.1)
        poses.append(make_pose(yaw(pan), eye))
        seen = move(CAMERA.scan(dice, solids, eye, pan, -0.4), np.linalg.inv(poses[-1]))
        scans.append(worn(dice, seen, 0.5))
    return scans, poses
