"""Placing solids in nested frames. Lengths are metres, and z is up."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.raycast import BALL, BOX, SOFT, SOLID, TUBE
from o3d_lepard.poses import random_rotation


def yaw(angle: float) -> np.ndarray:
    cosine, sine = np.cos(angle), np.sin(angle)
    return np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])


def pitch(angle: float) -> np.ndarray:
    cosine, sine = np.cos(angle), np.sin(angle)
    return np.array([[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]])


@dataclass(frozen=True)
class Place:
    """A frame within a scene. The places made from it by `at` add to the same scene."""

    dice: Dice
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))
    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))
    _rows: list[tuple] = field(default_factory=list)

    def at(self, x: float, y: float, z: float = 0, angle: float = 0) -> Place:
        origin = self.origin + self.rotation @ (x, y, z)
        return replace(self, origin=origin, rotation=self.rotation @ yaw(angle))

    def add(
        self,
        centre: ArrayLike,
        size: ArrayLike,
        kind: int = BOX,
        turn: np.ndarray | None = None,
        bump: float | None = None,
    ) -> None:
        dice = self.dice
        if bump is None:
            bump = dice.between(0, 0.25) * dice.chance(0.6)
        rotation = self.rotation if turn is None else self.rotation @ turn
        shape = dice.between(0.3, 1), bump, dice.between(0.3, 2)
        position = self.origin + self.rotation @ np.asarray(centre)
        self._rows.append((position, rotation, np.asarray(size) / 2, kind, *shape))

    def clutter(
        self, width: float, depth: float, most: int, sizes: tuple[float, float] = (0.06, 0.45)
    ) -> None:
        """Up to `most` odd things that stand on a rectangle around the origin."""
        dice = self.dice
        for _ in dice.times(0, most):
            size = dice.sizes(*sizes)
            turn = random_rotation(dice.rng) if dice.chance(0.15) else yaw(dice.angle() * dice.chance(0.6))
            centre = dice.around(width / 2), dice.around(depth / 2), size[2] / 2
            self.add(centre, size, dice.pick([BOX, BOX, BALL, TUBE, SOFT, SOFT]), turn)

    def solids(self) -> np.ndarray:
        return np.array(self._rows, SOLID)
