"""Streets from town to countryside, seen by a LiDAR on a vehicle."""

from dataclasses import replace

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.furniture import SIDES
from o3d_lepard.lightning_modules.scenes.layout import Place
from o3d_lepard.lightning_modules.scenes.raycast import BOX, SOFT, TUBE
from o3d_lepard.lightning_modules.scenes.sensors import Lidar
from o3d_lepard.lightning_modules.scenes.wear import Waves, worn

_HALF_LENGTH = 90
_BEAMS = 16, 32, 64, 64


def scan_street(dice: Dice, count: int = 5) -> list[np.ndarray]:
    """Scans of one new street, in the street's frame."""
    solids, hills = build_street(dice), Waves(dice, 70, dice.scale(0.1, 2.5))
    elevations = dice.between(-0.5, -0.25), dice.between(0.03, 0.4)
    lidar = Lidar(dice.pick(_BEAMS), elevations, dice.between(35, 90), 0.02, foliage_noise=0.25)
    height, sweeps, mixed = dice.between(0.8, 2.2), [], dice.chance(0.4)
    for _ in range(count):
        lidar = replace(lidar, beams=dice.pick(_BEAMS)) if mixed else lidar
        sweeps.append(lidar.scan(dice, solids, np.array([dice.around(20), dice.around(2), height])))
    return [worn(dice, points + hills(points), 8) for points in sweeps]


def build_street(dice: Dice) -> np.ndarray:
    street, kerb, built_up = Place(dice), dice.between(4, 16), dice.between(0, 1)
    street.add((0, 0, -1), (400, 400, 2))
    for side in SIDES:
        _build_frontage(street.at(0, side * kerb, 0, np.pi * (side < 0)), built_up)
    for _ in dice.times(3, 29):
        lane, heading = dice.between(2.5, kerb) * dice.pick(SIDES), dice.angle() * dice.chance(0.2)
        _car(street.at(dice.around(70), lane, 0, heading))
    for _ in range(int(20 + 130 * dice.scale(0.1, 1))):
        verge = (kerb + dice.scale(0.3, 40)) * dice.pick(SIDES)
        _tree_or_pole(street.at(dice.around(85), verge, 0, dice.angle()))
    return street.solids()


def _build_frontage(kerb: Place, built_up: float) -> None:
    dice, x = kerb.dice, -float(_HALF_LENGTH)
    while x < _HALF_LENGTH:
        width, depth, height = dice.between(6, 30), dice.between(6, 18), dice.between(3, 16)
        if dice.chance(built_up):
            askew = dice.normal(0.4) * dice.chance(0.3)
            plot = kerb.at(x + width / 2, dice.between(1, 10) + depth / 2, 0, askew)
            plot.add((0, 0, height / 2), (width, depth, height))
            plot.clutter(width, 1.2 * depth, 4, (1, 6))
        if dice.chance(0.5):
            fence = width, dice.between(0.2, 2), dice.between(0.3, 3)
            kerb.add((x + width / 2, dice.between(0, 2), 0.3), fence, dice.pick([BOX, SOFT]))
        x += width + dice.scale(0.5, 15)


def _car(place: Place) -> None:
    dice = place.dice
    place.add((0, 0, 0.6), (dice.between(3.6, 5), 1.8, 0.85), SOFT, bump=0)
    place.add((-0.2, 0, 1.15), (dice.between(2, 3.2), 1.6, dice.between(0.6, 1.6)), SOFT, bump=0)


def _tree_or_pole(place: Place) -> None:
    dice = place.dice
    height, trunk, crown = dice.between(0.3, 7), dice.between(0.12, 0.6), dice.scale(1, 8)
    place.add((0, 0, height / 2), (trunk, trunk, height), TUBE)
    if dice.chance(0.75):
        place.add((0, 0, height + crown / 4), crown * dice.sizes(0.7, 1.3), SOFT, bump=dice.between(0.1, 0.3))
