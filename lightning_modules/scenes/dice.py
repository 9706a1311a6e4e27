"""The random choices that scenes are made of."""

from collections.abc import Sequence

import numpy as np


class Dice:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self.rng.random()

    def around(self, reach: float) -> float:
        return self.between(-reach, reach)

    def scale(self, low: float, high: float) -> float:
        """Uniform in the logarithm."""
        return low * (high / low) ** self.rng.random()

    def sizes(self, low: float, high: float) -> np.ndarray:
        return np.array([self.scale(low, high) for _ in range(3)])

    def angle(self) -> float:
        return self.between(0, 2 * np.pi)

    def normal(self, spread: float) -> float:
        return self.rng.normal(0, spread)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def times(self, fewest: int, most: int) -> range:
        return range(self.rng.integers(fewest, most + 1))

    def pick[T](self, options: Sequence[T], odds: Sequence[float] | None = None) -> T:
        probabilities = None if odds is None else np.divide(odds, sum(odds))
        return options[self.rng.choice(len(options), p=probabilities)]
