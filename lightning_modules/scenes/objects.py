"""Single objects, machined or organic, seen by a range scanner from around them."""

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.furniture import Piece
from o3d_lepard.lightning_modules.scenes.layout import Place
from o3d_lepard.lightning_modules.scenes.raycast import BALL, BOX, SOFT, TUBE
from o3d_lepard.lightning_modules.scenes.sensors import Camera, direction
from o3d_lepard.lightning_modules.scenes.wear import Waves, worn
from o3d_lepard.poses import random_rotation


def scan_object(dice: Dice, count: int = 6) -> list[np.ndarray]:
    """Scans of one new object, in the object's frame. A few are fused from several sides."""
    solids = _build_object(dice)
    centre = solids["centre"].mean(0)
    reach = (np.linalg.norm(solids["centre"] - centre, axis=1) + solids["half"].max(1)).max()
    bend = Waves(dice, 2 * reach, reach * dice.scale(0.002, 0.15))
    lumps = Waves(dice, reach / 3, reach * dice.scale(0.0005, 0.015))

    def view() -> np.ndarray:
        camera = Camera(230, 0.25, reach, 10 * reach, reach * dice.scale(0.0002, 0.003))
        pan, tilt = dice.between(0, 5), dice.between(-0.9, 0.4)
        return camera.scan(dice, solids, centre - 4 * reach * direction(pan, tilt), pan, tilt)

    scans = [np.concatenate([view() for _ in range(1 if dice.chance(0.8) else 5)]) for _ in range(count)]
    return [worn(dice, points + bend(points) + lumps(points), reach / 5) for points in scans]


def _build_object(dice: Dice) -> np.ndarray:
    place = Place(dice)
    if dice.chance(0.25):
        Piece(dice).put(place)
        return place.solids()
    machined, joints = dice.chance(0.35), [np.zeros(3)]
    for part in dice.times(4, 39):
        size = dice.sizes(0.1, 1) / (1 + part / 10)
        joints.append(dice.rng.normal(dice.pick(joints), 0.45 * size))
        turn = dice.rng.permutation(np.eye(3)) if machined else random_rotation(dice.rng)
        place.add(joints[-1], size, dice.pick([BOX, TUBE] if machined else [BALL, BALL, SOFT, TUBE]), turn)
    return place.solids()
