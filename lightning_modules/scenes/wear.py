"""What makes ideal shapes look scanned: bends and lumps, drift, holes and stray points."""

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice


class Waves:
    """A smooth random displacement of space."""

    def __init__(self, dice: Dice, wavelength: float, amplitude: float, count: int = 5) -> None:
        # NumPy's single-precision sine is several times faster.
        self._rates = dice.rng.normal(0, 3.6 / wavelength, (3, count)).astype(np.float32)
        self._phases = dice.rng.uniform(0, 2 * np.pi, count).astype(np.float32)
        self._amplitudes = dice.rng.normal(0, amplitude / count**0.5, (count, 3)).astype(np.float32)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.sin(points.astype(np.float32) @ self._rates + self._phases) @ self._amplitudes


def distorted(dice: Dice, points: np.ndarray, strength: float) -> np.ndarray:
    """A consumer depth camera's errors, which fusing its frames does not average out. In metres."""
    for wavelength, amplitude in (2.5, 0.03), (0.8, 0.014), (0.22, 0.008):
        points = points + Waves(dice, wavelength, strength * amplitude * dice.scale(0.6, 1.6), 6)(points)
    return points


def worn(dice: Dice, points: np.ndarray, unit: float) -> np.ndarray:
    """Adds what differs between two scans of one scene. `unit` is to the scene what a metre is to a room."""
    drift = Waves(dice, 3 * unit, unit * dice.scale(0.002, 0.025), 3)
    ripples = Waves(dice, 0.35 * unit, unit * dice.scale(0.0005, 0.006), 4)
    points = points + drift(points) + ripples(points)
    if dice.chance(0.6):
        holes = Waves(dice, unit * dice.scale(0.4, 2), 1, 4)
        points = points[holes(points)[:, 0] < dice.between(0.6, 1.6)]
    if len(points) and dice.chance(0.15):
        strays = dice.rng.choice(points, dice.rng.integers(10, 150))
        points = np.r_[points, dice.rng.normal(strays, 0.15 * unit)]
    return points
