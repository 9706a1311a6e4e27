"""Pairs as users bring them, for fitting the verdict: some have no right pose, and some come with a guess."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.layout import yaw
from o3d_lepard.lightning_modules.scenes.pairs import PairSource, endless_pairs
from o3d_lepard.poses import make_pose, move, random_rotation, uncentred

_SCENES = {"room": 0.6, "street": 0.15, "object": 0.25}
# All but the first are look-alikes: another scene of the same kind, or the same one changed or doubled.
_KINDS = {"related": 0.8, "unrelated": 0.11, "mirrored": 0.035, "rescaled": 0.035, "repeated": 0.02}
_ARRIVALS = {"random": 0.65, "upright": 0.23, "nearly aligned": 0.12}
_IN_A_WHOLE = 0.05
_WITH_INIT = 0.1


class Trial(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    truth: np.ndarray
    related: bool  # else no pose is right
    init: np.ndarray | None


def endless_trials(rng: np.random.Generator, own: PairSource | None = None) -> Iterator[Trial]:
    """Half of them rest on the user's `own` pairs. No unrelated one does: any two may overlap."""
    dice, own_pairs = Dice(rng), own(rng) if own else None
    streams = {scene: endless_pairs(rng, {scene: 1}, per_scene=1) for scene in _SCENES}
    earlier = {scene: deque([next(streams[scene]).target], 12) for scene in _SCENES}
    while True:
        scene, kind = _draw(dice, _SCENES), _draw(dice, _KINDS)
        others, is_own = list(earlier[scene]), kind != "unrelated" and own_pairs and dice.chance(0.5)
        source, target, *_ = next(own_pairs if own_pairs and is_own else streams[scene])
        if not is_own:
            earlier[scene].append(target)
        match kind:
            case "unrelated":
                target = others.pop()
            case "mirrored":
                source = source * (-1, 1, 1)
            case "rescaled":
                source = source * dice.scale(1.15, 1.6) ** dice.pick([-1, 1])
            case "repeated":
                target = _side_by_side(dice, target, [target])
        if dice.chance(_IN_A_WHOLE):
            target = _side_by_side(dice, target, others[: dice.rng.integers(3, 12)])
        arrival = _pose(dice, _draw(dice, _ARRIVALS), source, target)
        truth = np.linalg.inv(arrival)
        init = (
            _pose(dice, dice.pick(list(_ARRIVALS)), source, target) @ truth
            if dice.chance(_WITH_INIT)
            else None
        )
        yield Trial(move(source, arrival), target, truth, kind in ("related", "repeated"), init)


def _draw(dice: Dice, odds: dict[str, float]) -> str:
    return dice.pick(list(odds), list(odds.values()))


def _pose(dice: Dice, kind: str, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """A motion of a source that lies where it belongs."""
    here, there, size = np.median(source, axis=0), np.median(target, axis=0), source.std(0).max()
    if kind == "nearly aligned":
        spread = dice.scale(0.003, 0.1)
        turn, shift = (
            Rotation.from_rotvec(dice.rng.normal(0, spread, 3)),
            dice.rng.normal(0, spread * size, 3),
        )
        return uncentred(make_pose(turn.as_matrix(), shift), here, here)
    if kind == "upright":  # as in the frames of a sensor that has moved along the ground
        return uncentred(make_pose(yaw(dice.normal(dice.scale(0.02, 2)))), here, np.r_[there[:2], here[2]])
    return uncentred(make_pose(random_rotation(dice.rng), dice.rng.normal(0, size, 3)), here, there)


def _side_by_side(dice: Dice, scan: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray:
    centre, step = scan.mean(0), 4 * scan.std(0).max()
    places = dice.rng.permutation([(x, y, 0) for x in range(-1, 3) for y in range(-1, 3) if x or y])
    beside = ((own - own.mean(0)) * step / (4 * own.std(0).max()) for own in others)
    return np.concatenate(
        [scan, *(own + centre + step * at for own, at in zip(beside, places, strict=False))]
    )
