"""What the user knows of the pose beforehand: `init`, and how far the answer may lie from it."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from o3d_lepard.errors import InputError
from o3d_lepard.matches import PointMatches
from o3d_lepard.poses import centred, checked_pose, exactly_rigid, move, rotation_error, shift_error


@dataclass(frozen=True)
class Guess:
    arrival: np.ndarray  # the pose that the clouds came in
    init: np.ndarray | None = None
    within: tuple[float, float] | None = None  # degrees, and the distance at `pivot`
    pivot: np.ndarray | None = None  # the source's centroid

    @classmethod
    def checked(cls, init: ArrayLike | None, within: object) -> Guess:
        try:
            given: Any = getattr(init, "transformation", init)
            given = given.cpu().numpy() if hasattr(given, "cpu") else given
            pose = None if given is None else checked_pose(given)
        except (TypeError, ValueError) as error:
            raise InputError(f"init cannot be used: {error}") from None
        match tuple(within) if isinstance(within, tuple | list | np.ndarray) else within:
            case None:
                return cls(np.eye(4), pose)
            case (Real() as degrees, Real() as distance) if float(degrees) >= 0 and float(distance) >= 0:
                return cls(np.eye(4), pose, (float(degrees), float(distance)))
        raise InputError(f"within must be (degrees, distance), both at least 0, not {within!r}")

    @property
    def pose(self) -> np.ndarray:
        return self.arrival if self.init is None else self.init

    def centred(self, here: np.ndarray, there: np.ndarray, pivot: np.ndarray) -> Guess:
        """For poses between two surfaces with these centres."""
        init = None if self.init is None else centred(self.init, here, there)
        if init is not None:  # about the centre, so that rounded digits move no cloud at map coordinates
            init = exactly_rigid(init)
        return replace(self, arrival=centred(self.arrival, here, there), init=init, pivot=pivot - here)

    def allows(self, pose: np.ndarray) -> bool:
        if self.within is None or self.pivot is None:
            return True
        degrees, distance = self.within
        return (
            rotation_error(pose, self.pose) <= degrees
            and shift_error(pose, self.pose, self.pivot) <= distance
        )

    def possible(self, matches: PointMatches, slack: float) -> PointMatches:
        """The matches that some allowed pose could explain."""
        if self.within is None:
            return matches
        chord = 2 * np.sin(np.radians(min(self.within[0], 180)) / 2)
        reach = self.within[1] + chord * np.linalg.norm(matches.source - self.pivot, axis=1) + slack
        return matches.rows(np.linalg.norm(move(matches.source, self.pose) - matches.target, axis=1) < reach)
