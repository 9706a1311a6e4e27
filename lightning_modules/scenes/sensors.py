"""Depth cameras and spinning LiDARs."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.raycast import cast

_UNSEEN_SHARE = 0.03  # of solids: black, glass or moved away


@dataclass(frozen=True)
class Camera:
    columns: int
    half_width: float  # the tangent of half the horizontal field of view
    near: float
    far: float
    noise: float

    def scan(self, dice: Dice, solids: np.ndarray, eye: np.ndarray, pan: float, tilt: float) -> np.ndarray:
        across = np.linspace(-self.half_width, self.half_width, self.columns)
        y, z = np.meshgrid(across, 0.75 * np.linspace(across[0], across[-1], self.columns * 3 // 4))
        rotation = Rotation.from_euler("ZYX", [pan, -tilt, dice.normal(0.08)]).as_matrix()
        rays = np.c_[np.ones(y.size), y.ravel(), z.ravel()] @ rotation.T
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        solids = self._in_view(solids, eye, rotation[:, 0])
        return measure(dice, solids, eye, rays, (self.near, self.far), np.full(len(solids), self.noise))

    def _in_view(self, solids: np.ndarray, eye: np.ndarray, axis: np.ndarray) -> np.ndarray:
        offsets, reach = solids["centre"] - eye, np.linalg.norm(solids["half"], axis=1)
        distance, cosine = np.linalg.norm(offsets, axis=1), 1 / np.hypot(1, 1.25 * self.half_width)
        return solids[(offsets @ axis > cosine * distance - 2 * reach) & (distance - reach < self.far)]


@dataclass(frozen=True)
class Lidar:
    beams: int
    elevations: tuple[float, float]
    far: float
    noise: float
    foliage_noise: float = 0.0  # on bumpy solids, which stand for trees and bushes

    def scan(self, dice: Dice, solids: np.ndarray, eye: np.ndarray) -> np.ndarray:
        steps = np.linspace(0, 2 * np.pi, 36_000 // max(self.beams, 32), endpoint=False)
        pan, tilt = np.meshgrid(steps, np.linspace(*self.elevations, self.beams))
        rays = direction(pan.ravel(), tilt.ravel())
        rays = rays @ Rotation.from_rotvec(dice.rng.normal(0, 0.02, 3)).as_matrix()
        noise = self.noise + self.foliage_noise * (solids["bump_size"] > 0.1)
        return measure(dice, solids, eye, rays, (0, self.far), noise)


def direction(pan: np.ndarray | float, tilt: np.ndarray | float) -> np.ndarray:
    return np.stack([np.cos(pan) * np.cos(tilt), np.sin(pan) * np.cos(tilt), np.sin(tilt)], -1)


def measure(
    dice: Dice,
    solids: np.ndarray,
    eye: np.ndarray,
    rays: np.ndarray,
    limits: tuple[float, float],
    noise_by_solid: np.ndarray,
) -> np.ndarray:
    ranges, hits = cast(eye, rays, solids, float(limits[1]))
    seen = np.append(dice.rng.random(len(solids)) > _UNSEEN_SHARE, False)  # a miss is index -1
    kept = seen[hits] & (ranges > limits[0])
    return eye + rays[kept] * dice.rng.normal(ranges[kept], noise_by_solid[hits[kept]])[:, None]
