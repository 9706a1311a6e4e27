"""Furnished rooms, seen in fused depth frames, single frames or LiDAR sweeps."""

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.furniture import Piece
from o3d_lepard.lightning_modules.scenes.layout import Place, yaw
from o3d_lepard.lightning_modules.scenes.raycast import BALL, BOX, SOFT, TUBE
from o3d_lepard.lightning_modules.scenes.sensors import Camera, Lidar
from o3d_lepard.lightning_modules.scenes.wear import Waves, distorted, worn

_WALL = 0.2


def scan_room(dice: Dice, count: int = 8) -> list[np.ndarray]:
    """Scans of one new room, in the room's frame."""
    size = np.array([dice.scale(2.6, 8), dice.scale(2.6, 8)])
    solids = build_room(dice, size)
    bend, lumps = Waves(dice, 4, dice.scale(0.003, 0.06)), Waves(dice, 0.5, dice.scale(0.001, 0.012))
    focus = np.r_[dice.rng.uniform(-0.45, 0.45, 2) * size, dice.between(0.3, 1.2)]
    stand = dice.rng.uniform(-0.3, 0.3, 2) * size
    far, noise = dice.between(2.8, 5), dice.scale(0.001, 0.012)
    uses_lidar, frames = dice.chance(0.12), 1 if dice.chance(0.15) else 4
    camera = Camera(dice.pick([150, 220] if frames == 1 else [84, 130]), 0.55, far / 10, far, noise)
    distortion, scans = dice.between(0.2, 1) * dice.chance(0.6), []
    lidar = None
    for _ in range(count):
        spot = np.clip(dice.rng.normal(stand, dice.scale(0.2, 1.5)), -0.4 * size, 0.4 * size)
        eye = np.r_[spot, dice.between(1.1, 1.8)]
        if uses_lidar:
            lidar = _any_lidar(dice, noise) if lidar is None or dice.chance(0.15) else lidar
            points = lidar.scan(dice, solids, eye)
        else:
            points = _sweep(dice, camera, solids, eye, dice.rng.normal(focus, (0.8, 0.8, 0.3)), frames)
            points = distorted(dice, points, distortion) if distortion else points
        scans.append(worn(dice, points + bend(points) + lumps(points), 1))
    return scans


def _any_lidar(dice: Dice, noise: float) -> Lidar:
    """One with few rings sees only a band of wall, whose edges must not be taken for the room's."""
    beams = dice.pick([12, 16, 24, 32, 64, 64])
    spread = beams * dice.between(0.012, 0.04)
    below = spread * dice.between(0.3, 0.7)
    return Lidar(beams, (max(-below, -1), min(spread - below, 1.2)), 20, 2 * noise)


def _sweep(
    dice: Dice, camera: Camera, solids: np.ndarray, eye: np.ndarray, aim: np.ndarray, frames: int
) -> np.ndarray:
    """The frames of a hand-held camera that moves and turns steadily."""
    x, y, z = aim - eye
    pan, tilt = np.arctan2(y, x), np.clip(np.arctan2(z, np.hypot(x, y) + 0.4), -0.9, 0.2)
    pace = dice.between(0.3, 1.3)
    step = dice.rng.normal(0, (0.08, 0.08, 0.03)) * pace
    pan_step, tilt_step = dice.normal(0.14 * pace), dice.normal(0.1 * pace)
    return np.concatenate(
        [
            camera.scan(dice, solids, eye + k * step, pan + k * pan_step, tilt + k * tilt_step)
            for k in range(frames)
        ]
    )


def build_room(dice: Dice, size: np.ndarray) -> np.ndarray:
    room, height, fullness = Place(dice), dice.between(2.3, 3.3), dice.between(0.45, 1)
    for level in (-_WALL / 2, height + _WALL / 2):
        room.add((0, 0, level), (30, 30, _WALL))
    for side in range(4):
        length, away = size[side % 2], size[1 - side % 2] / 2
        wall = room.at(0, 0, 0, side * np.pi / 2).at(0, -away)
        _build_wall(wall, length, height)
        _furnish_wall(wall, length, away, fullness)
    for _ in range(dice.rng.poisson(fullness * size.prod() / 9)):
        angle = dice.pick(range(4)) * np.pi / 2 if dice.chance(0.6) else dice.angle()
        Piece(dice).put(room.at(dice.around(0.28 * size[0]), dice.around(0.28 * size[1]), 0, angle))
    return room.solids()


def _build_wall(wall: Place, length: float, height: float) -> None:
    dice, x = wall.dice, -length / 2 - _WALL
    while x < length / 2:
        build = dice.pick([_plain_stretch, _doorway, _window], [0.68, 0.16, 0.16])
        width = dice.between(0.75, 1) if build is _doorway else dice.between(0.7, 2.5)
        build(wall.at(x + width / 2, 0), width, height)
        x += width


def _plain_stretch(place: Place, width: float, height: float) -> None:
    dice = place.dice
    step = dice.between(0.05, 0.6) * dice.chance(0.22)
    place.add((0, (step - _WALL) / 2, height / 2), (width, _WALL + step, height))
    for _ in dice.times(0, 2):
        fitting = dice.between(0.15, 1.2), dice.scale(0.04, 0.6), dice.scale(0.05, 0.9)
        kind = dice.pick([BOX, SOFT, TUBE, BALL], [15, 3, 1, 1])
        place.add((dice.around(width / 2), step, dice.between(0.3, 2.2)), fitting, kind)


def _opening(place: Place, width: float, height: float, sill: float, lintel: float) -> bool:
    """Builds the wall around a hole, and says whether a door or a blind closes it."""
    place.add((0, -_WALL / 2, sill / 2), (width, _WALL, sill))
    place.add((0, -_WALL / 2, (lintel + height) / 2), (width, _WALL, height - lintel))
    closed = place.dice.chance(0.6)
    if closed:
        place.add((0, place.dice.between(-0.2, -0.06), height / 2), (width, 0.04, height))
    return closed


def _doorway(place: Place, width: float, height: float) -> None:
    if not _opening(place, width, height, 0.01, 2.05):
        hinge = place.at(-width / 2, 0)
        swing = yaw(place.dice.between(0.3, 1.8))
        hinge.add(swing @ (width / 2, 0, 1), (width, 0.05, 2), BOX, swing)
        hinge.add((0, place.dice.between(-2, -1), height / 2), (4, 0.1, height))  # the corridor's far wall


def _window(place: Place, width: float, height: float) -> None:
    dice = place.dice
    _opening(place, width, height, dice.between(0.6, 1.1), dice.between(1.9, 2.25))
    if dice.chance(0.4):
        for x in np.arange(0, width * dice.between(0.2, 1), 0.13):
            fold = dice.between(0.1, 0.22), 0.12, 0.95 * height
            place.add((x - width / 2, dice.between(0.04, 0.14), height / 2), fold, TUBE)


def _furnish_wall(wall: Place, length: float, away: float, fullness: float) -> None:
    dice, x = wall.dice, -length / 2
    while x < length / 2 - 0.3:
        piece = Piece(dice)
        if dice.chance(fullness) and piece.depth < 1.2 * away:
            askew = dice.normal(0.3) * dice.chance(0.2)
            piece.put(wall.at(x + piece.width / 2, piece.depth / 2 + dice.scale(0.01, 0.3), 0, askew))
        x += piece.width + dice.scale(0.01, 0.6)
