"""The results as subclasses of Open3D's. The command does without them, since Open3D is slow to load."""

from copy import deepcopy
from functools import cached_property
from typing import Any, Self

import numpy as np
import open3d as o3d

from o3d_lepard.result import Registration, ScoredPose


class _Open3DResult(ScoredPose, o3d.pipelines.registration.RegistrationResult):
    @classmethod
    def of(cls, plain: ScoredPose) -> Self:
        return _restore(cls, vars(plain))

    @cached_property
    def correspondence_set(self) -> o3d.utility.Vector2iVector:
        return o3d.utility.Vector2iVector(self._scores().pairs)

    # Open3D's own result does not pickle, and its copies are of the base class.

    def __reduce__(self) -> tuple:
        state = vars(self) | {"_scored": self._scores(), "transformation": np.array(self.transformation)}
        state.pop("correspondence_set", None)
        return _restore, (type(self), state)

    def __copy__(self) -> Self:
        return _restore(*self.__reduce__()[1])

    def __deepcopy__(self, memo: dict) -> Self:
        return _restore(*deepcopy(self.__reduce__()[1], memo))


class RegistrationResult(Registration, _Open3DResult):
    """What `register` returns: a pose, with a verdict."""

    def __repr__(self) -> str:
        return (
            f"RegistrationResult with trusted={self.trusted} ({self.reason}), fitness={self.fitness:.4g}, "
            f"inlier_rmse={self.inlier_rmse:.4g}. Access transformation to get the result."
        )


class MatchResult(_Open3DResult):
    """A pose from given `matches` (K x 2 rows), with the probability that each of them is an inlier."""

    matches: np.ndarray
    inlier_probabilities: np.ndarray

    def __repr__(self) -> str:
        return (
            f"RegistrationResult with fitness={self.fitness:.4g}, inlier_rmse={self.inlier_rmse:.4g}, "
            f"and about {self.inlier_probabilities.sum():.0f} inliers among {len(self.matches):,} matches. "
            "Access transformation to get the result."
        )


def _restore[Result: _Open3DResult](kind: type[Result], state: dict[str, Any]) -> Result:
    result = kind.__new__(kind)
    o3d.pipelines.registration.RegistrationResult.__init__(result)
    for name, value in state.items():
        setattr(result, name, value)
    return result
