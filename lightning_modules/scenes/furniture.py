"""Pieces of furniture. Each stands on its place's origin, with its back towards -y."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.layout import Place, pitch, yaw
from o3d_lepard.lightning_modules.scenes.raycast import BALL, BOX, SOFT, TUBE

SIDES = (-1, 1)


def _legs(place: Place, width: float, depth: float, height: float) -> None:
    thick = place.dice.between(0.025, 0.08)
    for x in SIDES:
        for y in SIDES:
            place.add((x * (width - thick) / 2, y * (depth - thick) / 2, height / 2), (thick, thick, height))


def _chair(place: Place, width: float, depth: float) -> None:
    dice = place.dice
    seat, back, kind = dice.between(0.4, 0.52), dice.between(0.25, 0.65), dice.pick([BOX, SOFT])
    place.add((0, 0, seat), (width, depth, dice.between(0.04, 0.12)), kind)
    centre = 0, -depth / 2, seat + back / 2 + dice.between(0, 0.15)
    place.add(centre, (width, dice.between(0.03, 0.1), back), kind, pitch(dice.between(0, 0.25)))
    if dice.chance(0.6):
        _legs(place, width, depth, seat)
    else:
        place.add((0, 0, seat / 2), (0.07, 0.07, seat), TUBE)
        place.add((0, 0, 0.06), (width, depth, 0.05), TUBE)
    if dice.chance(0.4):
        for x in SIDES:
            place.add((x * width / 2, 0, seat + 0.2), (0.06, 0.7 * depth, 0.05))


def _table(place: Place, width: float, depth: float) -> None:
    dice = place.dice
    height = dice.between(0.4, 0.55) if dice.chance(0.2) else dice.between(0.7, 0.8)
    place.add((0, 0, height), (width, depth, dice.between(0.03, 0.1)), TUBE if dice.chance(0.15) else BOX)
    if dice.chance(0.6):
        _legs(place, 0.9 * width, 0.9 * depth, height)
    else:
        for x in SIDES:
            place.add((0.42 * x * width, 0, height / 2), (dice.between(0.03, 0.4), depth, height))
    place.at(0, 0, height).clutter(0.9 * width, 0.8 * depth, 9)
    for _ in dice.times(0, 2 * dice.chance(0.5)):
        screen = dice.between(0.35, 0.6), 0.05, dice.between(0.28, 0.4)
        centre = dice.around(0.4 * width), -depth / 4, height + dice.between(0.25, 0.35)
        place.add(centre, screen, BOX, yaw(dice.around(0.5)))
    for _ in dice.times(0, 3):
        side, seat = 1 if dice.chance(0.7) else -1, dice.between(0.4, 0.6)
        facing = np.pi * (side > 0) + dice.normal(0.5)
        away = side * (depth / 2 + dice.between(-0.1, 0.4))
        _chair(place.at(dice.around(width / 2), away, 0, facing), seat, seat)


def _cabinet(place: Place, width: float, depth: float) -> None:
    dice = place.dice
    height = dice.between(0.45, 1.1) if dice.chance(0.7) else dice.between(1.4, 2.2)
    place.add((0, 0, height / 2 + 0.04), (width, depth, height - 0.08))
    place.add((0, 0.01, height), (width + 0.03, depth + dice.between(0, 0.06), 0.04))
    place.at(0, 0, height).clutter(0.9 * width, 0.7 * depth, 7)
    if height < 1.1 and dice.chance(0.4):
        cupboard = width * dice.between(0.5, 1), 0.34, dice.between(0.5, 0.8)
        place.add((dice.around(0.2), 0.17 - depth / 2, dice.between(1.7, 1.9)), cupboard)


def _shelf(place: Place, width: float, depth: float) -> None:
    height = place.dice.between(0.8, 2.2)
    for x in SIDES:
        place.add((x * width / 2, 0, height / 2), (0.03, depth, height))
    for level in np.linspace(0.05, height, place.dice.pick([3, 4, 5, 6])):
        place.add((0, 0, level), (width, depth, 0.03))
        place.at(0, 0, level).clutter(0.85 * width, 0.3 * depth, 4, (0.1, 0.35))


def _sofa(place: Place, width: float, depth: float) -> None:
    dice = place.dice
    seat, arm, kind = dice.between(0.38, 0.5), dice.between(0.1, 0.3), SOFT if dice.chance(0.8) else BOX
    place.add((0, 0, seat / 2), (width, depth, seat), kind, bump=dice.between(0, 0.05))
    back = width, dice.between(0.2, 0.35), dice.between(0.6, 1)
    place.add((0, 0.12 - depth / 2, 0.5), back, kind, pitch(dice.between(0, 0.2)), dice.between(0, 0.1))
    for x in SIDES:
        place.add((x * (width - arm) / 2, 0, 0.32), (arm, depth, 0.64), kind, bump=0.02)
    for _ in dice.times(0, 3):
        centre = dice.around(0.4 * width), dice.between(-0.2, 0), seat + 0.18
        lean = yaw(dice.around(0.6)) @ pitch(dice.between(0, 0.7))
        place.add(centre, (dice.between(0.35, 0.5), 0.18, 0.4), SOFT, lean)


def _bed(place: Place, width: float, depth: float) -> None:
    dice = place.dice
    height = dice.between(0.45, 0.7)
    place.add((0, 0, height / 2), (width, depth, height), SOFT, bump=dice.between(0, 0.08))
    place.add((0, 0.04 - depth / 2, 0.5), (width + dice.between(0, 0.3), 0.08, dice.between(0.8, 1.6)))
    for _ in dice.times(1, 4):
        centre = dice.around(width / 3), dice.between(0.2, 0.5) - depth / 2, height + 0.1
        place.add(centre, (dice.between(0.5, 0.7), 0.42, 0.2), SOFT, pitch(dice.between(-1, 0)))
    place.at(0, 0, height - 0.08).clutter(0.7 * width, 0.7 * depth, 3, (0.15, 0.7))


def _stairs(place: Place, width: float, depth: float) -> None:
    for step in place.dice.times(4, 12):
        height = 0.18 * (step + 1)
        place.add((0, depth / 2 - 0.27 * step, height / 2), (width, 0.28, height))


def _lamp(place: Place, width: float, depth: float) -> None:
    dice = place.dice
    height, stem = dice.between(0.5, 1.7), dice.between(0.04, 0.2)
    place.add((0, 0, height / 2), (stem, stem, height), TUBE)
    place.add((0, 0, height), (width, depth, dice.between(0.2, 0.6)), dice.pick([TUBE, BALL, SOFT]))


def _pile(place: Place, width: float, depth: float) -> None:
    size = place.dice.sizes(0.15, 0.9)
    place.add((0, 0, size[2] / 2), size, place.dice.pick([BOX, TUBE, SOFT]), yaw(place.dice.angle()))
    place.clutter(0.6 * width, 0.6 * depth, 4, (0.15, 0.9))


class _Kind(NamedTuple):
    build: Callable[[Place, float, float], None]
    odds: float
    widths: tuple[float, float]
    depths: tuple[float, float]


_KINDS = (
    _Kind(_table, 5, (0.6, 2.4), (0.5, 1.1)),
    _Kind(_cabinet, 6, (0.4, 2.6), (0.35, 0.7)),
    _Kind(_shelf, 2, (0.5, 1.6), (0.25, 0.5)),
    _Kind(_sofa, 2.5, (0.8, 2.3), (0.75, 1)),
    _Kind(_bed, 1.2, (1, 2), (1.9, 2.1)),
    _Kind(_stairs, 0.25, (0.8, 1.3), (1, 2)),
    _Kind(_lamp, 1.2, (0.25, 0.6), (0.25, 0.6)),
    _Kind(_chair, 2, (0.4, 0.7), (0.4, 0.65)),
    _Kind(_pile, 3, (0.3, 1.2), (0.3, 0.9)),
)


class Piece:
    """A random piece, whose footprint is known before it is given a place."""

    def __init__(self, dice: Dice) -> None:
        self._kind = dice.pick(_KINDS, [kind.odds for kind in _KINDS])
        self.width, self.depth = dice.between(*self._kind.widths), dice.between(*self._kind.depths)

    def put(self, place: Place) -> None:
        self._kind.build(place, self.width, self.depth)
