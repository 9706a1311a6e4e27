"""Skeletons of people, of animals on four legs, and of things with any limbs. Lengths are metres."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.shapes.flesh import Skeleton

type Limits = tuple[float | tuple[float, float], ...]

_FRONT, _LEFT, _UP = np.eye(3)
# How far each of a leg's bones slants forward, how far it turns, and its habit.
type _Leg = tuple[tuple[float, ...], list[Limits], list[list[tuple[float, ...]]]]
_HIND_LEG: _Leg = (
    (0.35, -0.55, 0.1),
    [((-10, 25), 60, 12), (0, (-30, 70), 0), (0, (-85, 35), 0)],
    [[(-5, 10, 0), (3, -45, 0)], [(0, -12, 0), (0, 70, 0)], [(0, 5, 0), (0, -95, 0)]],
)
_FORELEG: _Leg = (
    (-0.25, 0.03, 0),
    [((-10, 25), 60, 12), (0, (-95, 20), 0), (0, (-10, 110), 0)],
    [[(-6, -5, 0), (-5, 20, 0)], [(0, 5, 0), (0, -90, 0)], [(0, 0, 0), (0, 60, 0)]],
)


class _Builder(Skeleton):
    def __init__(self, dice: Dice) -> None:
        super().__init__()
        self.dice, self.oddness = dice, dice.scale(0.04, 0.25)

    def about(self, size: float) -> float:
        return size * np.exp(self.dice.normal(self.oddness))

    @contextmanager
    def both_sides(self) -> Iterator[None]:
        first = len(self.bones), len(self.lumps)
        yield
        self.mirror(*first)

    def limb(
        self,
        parent: int,
        start: np.ndarray,
        steps: Sequence[np.ndarray],
        radii: Iterable[float],
        limits: Sequence[Limits],
        squash: Sequence[float] = (1, 1, 1),
    ) -> tuple[int, np.ndarray]:
        """A chain of bones, some with a muscle. Returns the last one and its tip."""
        for step, ends, own in zip(steps, pairwise(map(self.about, radii)), limits, strict=True):
            parent, end = self.bone(parent, start, *own), start + step
            self.lump(parent, start, end, ends, squash)
            if self.dice.chance(0.6):
                bulge = (
                    start + self.dice.between(0.2, 0.4) * step + self.dice.rng.normal(0, 0.15 * ends[0], 3)
                )
                self.lump(
                    parent, bulge, bulge + 0.3 * step, np.multiply((1.0, 0.85), np.mean(ends)) * 1.1, squash
                )
            start = end
        return parent, start

    def tail(
        self, parent: int, start: np.ndarray, reach: np.ndarray, radii: Sequence[float], bend: float
    ) -> None:
        for ends in pairwise(np.linspace(radii[0], radii[1], 6)):
            parent = self.bone(parent, start, bend / 2, bend, bend)
            self.lump(parent, start, start := start + reach / 5, ends)

    def trinkets(self, most: int) -> None:
        """Bumps that stand for clothes, hair, fur and whatever is carried."""
        for _ in self.dice.times(0, most):
            host = self.dice.pick(self.lumps)
            radius, out = host.radii.mean(), _direction(self.dice)
            start = (
                host.ends[0]
                + self.dice.between(0, 1) * (host.ends[1] - host.ends[0])
                + 0.6 * radius * out * host.squash
            )
            end = start + radius * self.dice.scale(0.1, 1.5) * _direction(self.dice)
            self.lump(host.bone, start, end, radius * self.dice.between(0.3, 0.7), self.dice.sizes(0.6, 1.2))


def person(dice: Dice) -> Skeleton:
    body = _Builder(dice)
    about, fat = body.about, dice.scale(0.85, 1.3)
    hips, chest = about(0.14) * fat, about(0.135) * fat
    heights = np.cumsum([0, about(0.13), about(0.17), about(0.14)])[:, None] * _UP
    radii, spine = [hips, about(0.115) * fat**1.5, chest, 0.95 * chest], [body.bone(0, heights[0], 0, 0, 0)]
    spine += [body.bone(k, heights[k + 1], 18, (-18, 32), 22) for k in range(2)]
    for k, bone in enumerate(spine):
        body.lump(
            bone,
            heights[k],
            heights[k + 1] - 0.03 * (k == 2) * _UP,
            radii[k : k + 2],
            (about(0.74), 1.05, 0.8),
        )
    neck, skull = body.limb(
        spine[2], heights[3] + 0.05 * _UP, [about(0.1) * _UP + 0.02 * _FRONT], [0.055, 0.047], [(15, 25, 25)]
    )
    head, size = body.bone(neck, skull, 15, 25, 40), about(0.092)
    crown = skull + size * np.array([0.1, 0, 0.95])
    body.lump(head, crown, crown + size * np.array([0.45, 0, -0.85]), [size, 0.5 * size], (1.05, 0.82, 1))
    body.lump(
        head,
        crown + size * np.array([1, 0, -0.1]),
        crown + size * np.array([1.15, 0, -0.45]),
        [0.1 * size, 0.17 * size],
    )
    if dice.chance(0.3):
        body.lump(
            head,
            crown - 0.3 * size * _FRONT,
            crown - size * np.array([0.7, 0, dice.between(0, 2)]),
            0.8 * size,
        )
    with body.both_sides():
        bust, seat = heights[2] + [0.55 * chest, 0.5 * chest, 0.03], np.array([-0.35, 0.45, -0.35]) * hips
        body.lump(
            spine[2],
            bust + np.array([-0.02, 0, 0.03]),
            bust + dice.between(-0.03, 0.03) * _FRONT,
            dice.between(0.04, 0.07),
        )
        body.lump(spine[0], seat, seat, about(0.62) * hips)
        body.lump(head, ear := crown + size * np.array([0, 0.8, -0.3]), ear, 0.28 * size, (0.7, 0.45, 1))
        _arm(body, spine[2], heights[3], about(1.25) * chest, fat)
        _leg(body, spine[0], np.array([0, 0.6 * hips, -0.06]), fat)
    if dice.chance(0.1):
        body.lump(spine[0], heights[0], -dice.between(0.15, 0.45) * _UP, [hips, about(0.24)], (0.85, 1, 0.4))
    body.trinkets(dice.pick([0, 0, 4, 14]))
    return body


def _arm(body: _Builder, chest: int, collar: np.ndarray, width: float, fat: float) -> None:
    about = body.about
    steps = [length * _LEFT for length in (width - 0.03, about(0.28), about(0.25))]
    limits: list[Limits] = [((-10, 20), 0, 15), ((-80, 65), 60, (-85, 25)), (0, (-30, 30), (-135, 0))]
    forearm, wrist = body.limb(
        chest, collar + 0.03 * _LEFT, steps, np.multiply([0.055, 0.052, 0.037, 0.025], fat), limits
    )
    body.set_habits([[(-74, 0, 0), (-66, -35, -50)], [(0, 0, -10), (0, 0, -120)]])
    hand, size = body.bone(forearm, wrist, 50, 60, 20), about(0.09)
    body.lump(hand, wrist, knuckles := wrist + 0.8 * size * _LEFT, [0.3 * size, 0.45 * size], (1, 0.7, 0.45))
    fingers, fan = body.bone(hand, knuckles, (-75, 10), 0, 0), body.dice.between(0, 0.3)
    for across in np.linspace(-1, 1, 4):
        root = knuckles + 0.33 * size * across * _FRONT
        body.lump(fingers, root, root + size * np.array([fan * across, 1.1, 0]), [0.125 * size, 0.1 * size])
    body.lump(
        hand,
        wrist + 0.25 * size * _LEFT,
        wrist + size * np.array([0.8, 0.8, -0.2]),
        [0.2 * size, 0.11 * size],
    )


def _leg(body: _Builder, pelvis: int, hip: np.ndarray, fat: float) -> None:
    about, down = body.about, np.array([0, 0.25, -0.97])
    limits: list[Limits] = [((-22, 30), (-105, 35), 30), (0, (0, 130), 8)]
    radii = np.multiply([0.088, 0.053, 0.032], fat)
    shin, ankle = body.limb(pelvis, hip, [about(0.43) * down, about(0.42) * down], radii, limits)
    body.set_habits([[(-15, 0, 0), (-12, -115, 0)], [(0, 3, 0), (0, 135, 0)]])
    foot, heel = body.bone(shin, ankle, 15, (-25, 50), 20), ankle + np.array([-0.02, 0, -0.04])
    body.lump(
        foot, heel, heel + np.array([about(0.18), 0.02, -0.015]), [about(0.038), about(0.04)], (1, 1, 0.6)
    )
    body.lump(foot, ankle, heel + 0.09 * _FRONT, 0.03)


def animal(dice: Dice) -> Skeleton:
    """From long, low and supple to tall and stiff."""
    body = _Builder(dice)
    about, girth, bend = body.about, dice.scale(0.14, 0.27), dice.between(8, 28)
    flat, tall = (1, dice.between(0.65, 1), 1), dice.between(0.4, 1.1)
    joints = np.linspace(0, 0.75, 5)[:, None] * _FRONT + dice.rng.normal(0, 0.015, (5, 1)) * _UP
    radii = [about(girth * share) for share in (0.85, dice.between(0.75, 1), 1, 1.05, 0.9)]
    spine = [body.bone(0, joints[0], 0, 0, 0)]
    spine += [body.bone(k, joints[k + 1], bend / 2, bend, bend) for k in range(3)]
    for k, bone in enumerate(spine):
        body.lump(bone, joints[k], joints[k + 1], radii[k : k + 2], flat)
    rise, size = dice.between(0.1, 1.1), dice.scale(0.075, 0.135)
    step = dice.scale(0.09, 0.3) * np.array([np.cos(rise), 0, np.sin(rise)])
    necks = [0.75 * girth, 0.35 * girth + 0.45 * size, 0.85 * size]
    neck, skull = body.limb(
        spine[3], joints[4] + 0.25 * girth * _UP, [step] * 2, necks, [(10, (-25, 40), 30)] * 2, flat
    )
    head, droop = body.bone(neck, skull, 20, 30, 30), dice.between(0.1, 1)
    facing = np.array([np.cos(droop), 0, -np.sin(droop)])
    skull, snout = skull + 0.4 * size * facing, size * dice.scale(0.8, 3.2) * facing
    body.lump(head, skull, skull + 0.2 * snout, [size, 0.9 * size], (1, dice.between(0.7, 1.05), 1))
    body.lump(head, skull, skull + snout, [0.75 * size, size * dice.between(0.35, 0.6)], (1, 0.85, 1))
    jaw = body.bone(head, skull, 0, (0, dice.pick([1, 30])), 0)
    body.lump(
        jaw, skull - 0.45 * size * _UP, skull + 0.85 * snout - 0.4 * size * _UP, [0.5 * size, 0.22 * size]
    )
    thick = dice.scale(0.022, 0.05)
    with body.both_sides():
        for _ in range(1 + dice.chance(0.15)):  # ears, and horns
            root = skull + size * np.array([-0.2, 0.5, 0.65])
            tip = root + size * dice.scale(0.6, 1.4) * np.array(
                [dice.normal(0.25), dice.between(0.1, 0.6), 1]
            )
            body.lump(
                body.bone(head, root, 12, 12, 12),
                root,
                tip,
                [size * dice.between(0.25, 0.5), 0.14 * size],
                (0.6, 1, 1),
            )
        for bone, root, (slants, limits, habits) in (
            (spine[0], joints[0], _HIND_LEG),
            (spine[3], joints[4], _FORELEG),
        ):
            lengths = [about(tall * share) for share in (0.38, 0.36, 0.26)]
            steps = [
                own * np.array([about(slant), 0.08, -1]) for own, slant in zip(lengths, slants, strict=True)
            ]
            top = girth * (0.68 if bone == spine[0] else 0.5)
            widths = [top, 0.3 * top + thick, 1.15 * thick, thick]
            leg, ankle = body.limb(
                bone, root + 0.48 * girth * flat[1] * _LEFT, steps, widths, limits, (1, 0.8, 1)
            )
            body.set_habits(habits)
            toe = ankle + np.array([dice.between(0.03, 0.08), 0, -dice.between(0.01, 0.07)])
            body.lump(
                body.bone(leg, ankle, 8, (-25, 55), 8), ankle, toe, [thick, about(1.3) * thick], (1, 1, 0.8)
            )
    reach = dice.between(0.15, 0.95) * np.array([-0.9, 0, dice.between(-0.7, 0.4)])
    body.tail(
        spine[0],
        girth * np.array([-0.65, 0, 0.45]),
        reach,
        dice.sizes(0.016, 0.05)[:2].tolist(),
        dice.between(15, 50),
    )
    body.trinkets(dice.pick([0, 0, 4, 14]))
    return body


def creature(dice: Dice) -> Skeleton:
    """A soft toy, a plant, a hose or a beast that nobody has seen: a bendy trunk with any limbs."""
    body, count = _Builder(dice), len(dice.times(2, 6))
    girth, bend = dice.scale(0.06, 0.3), dice.between(10, 35)
    steps = [np.array([dice.scale(0.1, 0.3), 0, dice.normal(0.05)]) for _ in range(count)]
    radii = [girth * dice.scale(0.5, 1.3) for _ in range(count + 1)]
    body.limb(0, np.zeros(3), steps, radii, [(bend,) * 3] * count, dice.sizes(0.5, 1.3).tolist())
    trunk, first = list(body.lumps), (len(body.bones), len(body.lumps))
    symmetric = dice.chance(0.6)
    for _ in dice.times(1, 3 if symmetric else 6):
        host, out, parts = dice.pick(trunk), _direction(dice), len(dice.times(1, 4))
        out[1] = abs(out[1]) + 0.4 if symmetric else out[1]
        steps = [dice.scale(0.1, 0.35) * (out + 0.3 * _direction(dice)) for _ in range(parts)]
        radii = np.geomspace(
            host.radii[1] * dice.between(0.3, 0.7), dice.scale(0.015, 0.06), parts + 1
        ).tolist()
        start = host.ends[1] + 0.5 * host.radii[1] * out * host.squash
        body.limb(
            host.bone, start, steps, radii, [tuple(dice.sizes(15, 60))] * parts, dice.sizes(0.5, 1.5).tolist()
        )
    if symmetric:
        body.mirror(*first)
    body.trinkets(12)
    return body


def _direction(dice: Dice) -> np.ndarray:
    vector = dice.rng.normal(size=3)
    return vector / np.linalg.norm(vector)
