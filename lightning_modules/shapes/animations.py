"""Meshes in several poses: skinned bodies and bending sheets."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.wear import Waves
from o3d_lepard.lightning_modules.shapes import bodies
from o3d_lepard.lightning_modules.shapes.flesh import Skeleton
from o3d_lepard.lightning_modules.shapes.postures import random_posture
from o3d_lepard.lightning_modules.shapes.regions import ANIMAL, PERSON, regions_of

_FRAMES = 6
_SHEET_STEPS = 110


class Animation(NamedTuple):
    frames: np.ndarray  # F x V x 3; a vertex is the same spot of the shape in each
    triangles: np.ndarray
    regions: np.ndarray | None = None  # V x 3, of a generated body


def _wandering(dice: Dice, draw: Callable[[], np.ndarray]) -> list[np.ndarray]:
    """Settings for each frame: new ones, or part of the way to new ones."""
    settings = [draw()]
    for _ in range(_FRAMES - 1):
        change = 1 if dice.chance(0.55) else dice.between(0.1, 0.7)
        settings.append(settings[-1] + change * (draw() - settings[-1]))
    return settings


def _skinned(build: Callable[[Dice], Skeleton], first_region: int | None, dice: Dice) -> Animation:
    skeleton = build(dice)
    vertices, triangles = skeleton.surface()
    weights = skeleton.skin_weights(vertices)
    for wavelength, height in (0.3, dice.scale(0.001, 0.008)), (0.08, dice.scale(0.0003, 0.004)):
        vertices = vertices + Waves(dice, wavelength, height * dice.chance(0.5), 8)(vertices)
    frames = []
    for angles in _wandering(dice, partial(random_posture, dice, skeleton)):
        blended = (weights @ np.float32(skeleton.bone_poses(angles).reshape(-1, 12))).reshape(-1, 3, 4)
        posed = np.einsum("vij,vj->vi", blended[..., :3], vertices) + blended[..., 3]
        # Muscles bulge and clothes crease differently in each pose.
        frames.append(posed + Waves(dice, dice.scale(0.1, 0.4), dice.scale(0.0005, 0.005))(vertices))
    regions = None if first_region is None else regions_of(vertices, first_region)
    return Animation(np.array(frames), triangles, regions)


def _sheet(dice: Dice) -> Animation:
    """Cloth, a leaf or a panel, with a ragged outline and a relief, rolled about a few lines."""
    steps = np.linspace(-1, 1, _SHEET_STEPS)
    flat = np.stack(np.meshgrid(steps, steps * dice.between(0.5, 1), [0.0], indexing="ij"), -1).reshape(-1, 3)
    corners = np.arange(len(flat)).reshape(_SHEET_STEPS, -1)[:-1, :-1].reshape(-1, 1)
    triangles = (corners + np.array([0, 1, _SHEET_STEPS, 1, _SHEET_STEPS + 1, _SHEET_STEPS])).reshape(-1, 3)
    outline = np.linalg.norm(flat, axis=1) + Waves(dice, dice.between(0.7, 2), 0.4)(flat)[:, 0]
    triangles = triangles[outline[triangles[:, 0]] <= np.quantile(outline, dice.between(0.5, 1))]
    for wavelength in 0.9, 0.3:
        flat[:, 2] += np.abs(Waves(dice, wavelength, wavelength * dice.scale(0.02, 0.09), 8)(flat)[:, 0])
    lines = [(dice.angle(), dice.around(0.5), dice.scale(0.3, 1.2)) for _ in range(3)]
    frames = []
    for turns in _wandering(dice, lambda: dice.rng.normal(0, 0.7, len(lines))):
        frame = flat
        for line, turn in zip(lines, turns, strict=True):
            frame = _rolled(frame, *line, turn)
        frames.append(frame + Waves(dice, 1.0, dice.scale(0.003, 0.03))(flat))
    return Animation(np.array(frames), triangles)


def _rolled(points: np.ndarray, heading: float, start: float, width: float, turn: float) -> np.ndarray:
    """Bends a strip of the plane z = 0 into an arc of `turn` radians; what lies beyond it follows."""
    across = np.array([np.cos(heading), np.sin(heading), 0])
    beyond, height, radius = points @ across - start, points[:, 2], width / turn
    angle, rest = beyond.clip(0, width) / radius, beyond - beyond.clip(0, width)
    rolled = points + np.outer((radius - height) * np.sin(angle) + rest * np.cos(angle) - beyond, across)
    rolled[:, 2] = radius - (radius - height) * np.cos(angle) + rest * np.sin(angle)
    return rolled


SHAPES: dict[str, Callable[[Dice], Animation]] = {
    "person": partial(_skinned, bodies.person, PERSON),
    "animal": partial(_skinned, bodies.animal, ANIMAL),
    "creature": partial(_skinned, bodies.creature, None),
    "sheet": _sheet,
}
