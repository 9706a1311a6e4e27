"""Open3D's result, with what we add to it."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import open3d as o3d

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.scores import NO_SCORES, Scored, Scores, score
from o3d_lepard.verdict import Verdict


class ScoredResult(o3d.pipelines.registration.RegistrationResult):
    """`transformation` maps the source into the target.

    Open3D's three scores cover the whole clouds, which can take longer than the registration, so they are
    computed when first read. Until then the result holds on to copies of the clouds.
    """

    def __init__(
        self,
        pose: np.ndarray | None,
        clouds: tuple[np.ndarray, np.ndarray] | tuple[PreparedCloud, PreparedCloud],
        distance: float,
        device: str,
        threads: int,
    ) -> None:
        """With no pose it is Open3D's empty result."""
        super().__init__()
        self.max_correspondence_distance, self.device = distance, device
        self._scored: Scores | Callable[[], Scores] = NO_SCORES
        if pose is not None:
            source, target = (_scored_points(cloud) for cloud in clouds)
            self.transformation, self._scored = pose, partial(score, source, target, pose, distance, threads)

    @cached_property
    def fitness(self) -> float:
        return self._scores().fitness

    @cached_property
    def inlier_rmse(self) -> float:
        return self._scores().inlier_rmse

    @cached_property
    def correspondence_set(self) -> o3d.utility.Vector2iVector:
        return o3d.utility.Vector2iVector(self._scores().pairs)

    @cached_property
    def information(self) -> np.ndarray:
        """6 x 6, for an edge of Open3D's `PoseGraph`."""
        return self._scores().information

    def _scores(self) -> Scores:
        scored = self._scored
        if not isinstance(scored, Scores):
            scored = self._scored = scored()
        return scored

    # Open3D's own result does not pickle, and its copies are of the base class.

    def __reduce__(self) -> tuple:
        state = vars(self) | {"_scored": self._scores(), "transformation": np.array(self.transformation)}
        state.pop("correspondence_set", None)
        return _restore, (type(self), state)

    def __copy__(self) -> Self:
        return _restore(*self.__reduce__()[1])

    def __deepcopy__(self, memo: dict) -> Self:
        return _restore(*deepcopy(self.__reduce__()[1], memo))


class RegistrationResult(ScoredResult):
    """What `register` returns: a pose, with a verdict."""

    def __init__(
        self,
        transformation: np.ndarray,
        verdict: Verdict,
        rivals: list[np.ndarray],
        clouds: tuple[PreparedCloud, PreparedCloud],
        *,
        max_correspondence_distance: float,
        voxel_size: float,
        device: str,
        threads: int,
    ) -> None:
        super().__init__(transformation, clouds, max_correspondence_distance, device, threads)
        self.trusted, self.confidence, self.reason = verdict.trusted, verdict.confidence, verdict.reason
        self.rivals, self.voxel_size = rivals, voxel_size

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON; of the correspondences, only their number."""
        names = "trusted", "confidence", "reason", "fitness", "inlier_rmse", "max_correspondence_distance"
        return {
            "transformation": self.transformation.tolist(),
            **{name: getattr(self, name) for name in (*names, "voxel_size", "device")},
            "correspondences": len(self._scores().pairs),
            "rivals": [rival.tolist() for rival in self.rivals],
            "information": self.information.tolist(),
        }

    def __repr__(self) -> str:
        return (
            f"RegistrationResult with trusted={self.trusted} ({self.reason}), fitness={self.fitness:.4g}, "
            f"inlier_rmse={self.inlier_rmse:.4g}. Access transformation to get the result."
        )


class MatchResult(ScoredResult):
    """A pose from given `matches` (K x 2 rows), with the probability that each of them is an inlier."""

    matches: np.ndarray
    inlier_probabilities: np.ndarray

    def __repr__(self) -> str:
        return (
            f"RegistrationResult with fitness={self.fitness:.4g}, inlier_rmse={self.inlier_rmse:.4g}, "
            f"and about {self.inlier_probabilities.sum():.0f} inliers among {len(self.matches):,} matches. "
            "Access transformation to get the result."
        )


def _restore[Result: ScoredResult](kind: type[Result], state: dict[str, Any]) -> Result:
    result = kind.__new__(kind)
    o3d.pipelines.registration.RegistrationResult.__init__(result)
    for name, value in state.items():
        setattr(result, name, value)
    return result


def _scored_points(cloud: np.ndarray | PreparedCloud) -> Scored:
    if isinstance(cloud, PreparedCloud):
        return Scored(cloud.points, cloud.samples if cloud.is_mesh else None)
    return Scored(cloud)
