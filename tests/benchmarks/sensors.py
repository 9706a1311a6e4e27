"""Recall on generated scans from other makes of sensor. Of these, training has only 16 rings."""

from itertools import islice

import numpy as np
import typer
from scipy.spatial import KDTree

import o3d_lepard
from o3d_lepard.evaluation import report
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.rooms import build_room
from o3d_lepard.lightning_modules.scenes.sensors import Camera, Lidar, direction, measure
from o3d_lepard.lightning_modules.scenes.streets import build_street
from o3d_lepard.poses import make_pose, random_rotation, rotation_error, shift_error
from o3d_lepard.voxels import thin

LEAST_OVERLAP = 0.3  # of each scan


def depth_frame(half_width):
    return Camera(320, half_width, 0.4, 5, 0.008).scan


def spinning(rings, low, high):
    lidar = Lidar(rings, np.radians([low, high]), 100, 0.02, foliage_noise=0.25)
    return lambda dice, solids, eye, *_: lidar.scan(dice, solids, eye)


def rosette(dice, solids, eye, pan, tilt):
    """Two turning prisms, which draw petals in a cone of 70 degrees."""
    times = np.arange(60_000) / 60_000
    petals = 0.3 * (np.exp(2j * np.pi * 61 * times) + np.exp(-2j * np.pi * 38.3 * times))
    rays = direction(pan + petals.real, tilt + petals.imag)
    return measure(dice, solids, eye, rays, (0.5, 100), np.full(len(solids), 0.02))


def indoors(dice, sensor):
    """Two scans, and the distance within which a pose is right."""
    size = np.array([dice.scale(3, 8), dice.scale(3, 8)])
    solids, pan = build_room(dice, size), dice.angle()
    eyes = [np.r_[dice.rng.uniform(-0.25, 0.25, 2) * size, dice.between(1.2, 1.7)] for _ in range(2)]
    return [sensor(dice, solids, eye, pan + dice.normal(0.3), dice.between(-0.5, -0.1)) for eye in eyes], 0.15


def outdoors(dice, sensor):
    solids = build_street(dice)
    eyes = [np.array([along, dice.around(2), 1.8]) for along in (0, 10)]
    return [sensor(dice, solids, eye, dice.normal(0.15), 0) for eye in eyes], 0.6


CASES = {
    "Depth frames, 70 degrees": (indoors, depth_frame(0.7)),
    "Depth frames, 110 degrees": (indoors, depth_frame(1.43)),
    **{
        f"{name}, {place.__name__}": (place, sensor)
        for name, sensor in {
            "16 rings": spinning(16, -15, 15),
            "128 rings": spinning(128, -45, 45),
            "Rosette": rosette,
        }.items()
        for place in (indoors, outdoors)
    },
}


def outcomes(dice, place, sensor):
    while True:
        scans, shift = place(dice, sensor)
        if min(map(len, scans)) < 2000:
            continue
        own, other = (thin(scan, shift) for scan in scans)
        near = (KDTree(a).query(b)[0] < 1.5 * shift for a, b in ((own, other), (other, own)))
        if min(map(np.mean, near)) > LEAST_OVERLAP:
            truth = make_pose(turn := random_rotation(dice.rng))
            result = o3d_lepard.register(source := scans[0] @ turn, scans[1])
            pose = result.transformation
            yield (
                rotation_error(pose, truth) < 5 and shift_error(pose, truth, source.mean(0)) < shift,
                result.trusted,
            )


def main(pairs: int = 100):
    table = {"Recall %": {}, "Trusted and wrong": {}}
    for name, case in CASES.items():
        right, trusted = np.array(list(islice(outcomes(Dice(np.random.default_rng([7, 0])), *case), pairs))).T
        table["Recall %"][name], table["Trusted and wrong"][name] = (
            100 * right.mean(),
            np.sum(trusted & ~right),
        )
    report.print_paper_table(table)


if __name__ == "__main__":
    typer.run(main)
