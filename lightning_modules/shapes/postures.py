"""Angles for a skeleton's joints. Drawn one by one they would give only sprawling bodies."""

import numpy as np

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.shapes.flesh import Skeleton


def random_posture(dice: Dice, skeleton: Skeleton) -> np.ndarray:
    """Bones x 3, in degrees."""
    bones, is_symmetric = skeleton.bones, dice.chance(0.3)
    low, high = np.stack([bone.limits for bone in bones], 1)
    evenness = dice.pick([1, 1, 0.4])  # reaching takes joints to their limits
    shares = dice.rng.beta(evenness, evenness, low.shape)
    # For each limb: how far it is folded, and how much of its own whim it keeps beside its habit.
    manners = np.c_[dice.rng.beta(0.3, 0.6, len(bones)), dice.rng.uniform(0, 0.9, len(bones)) ** 2]
    curl, is_lazy = dice.between(0.5, 1) * dice.chance(0.7), dice.chance(0.65)
    for index, bone in enumerate(bones):
        parent = bones[bone.parent]
        if np.array_equal(bone.limits, parent.limits):  # a spine, a neck or a tail bends in one arc
            shares[index] += curl * (shares[bone.parent] - shares[index])
        if parent.habit is not None:
            manners[index] = manners[bone.parent]
        if is_symmetric and index in skeleton.twins:
            shares[index], manners[index] = shares[skeleton.twins[index]], manners[skeleton.twins[index]]
    angles = (low + (high - low) * shares) * dice.between(0.4, 1.5) ** dice.chance(0.5)
    angles = angles.clip(np.minimum(low, high), np.maximum(low, high))
    for own, bone, (fold, whim) in zip(angles, bones, manners, strict=True):
        if is_lazy and bone.habit is not None:
            habit = (1 - fold) * bone.habit[0] + fold * bone.habit[1]
            own[:] = habit + whim * (own - habit)
    return angles
