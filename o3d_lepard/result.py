"""A pose with Open3D's scores, and with a verdict."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.scores import NO_SCORES, Scored, Scores, score
from o3d_lepard.verdict import Verdict


class ScoredPose:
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
        self.transformation = np.eye(4)
        self.max_correspondence_distance, self.device = distance, device
        self._scored: Scores | Callable[..., Scores] = NO_SCORES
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
    def information(self) -> np.ndarray:
        """6 x 6, for an edge of Open3D's `PoseGraph`."""
        return self._scores().information

    def sampled_scores(self, most: int) -> tuple[float, float]:
        """`fitness` and `inlier_rmse` on at most that many of the source's points, which is far quicker."""
        scores = self._scored if isinstance(self._scored, Scores) else self._scored(most=most)
        return scores.fitness, scores.inlier_rmse

    def _scores(self) -> Scores:
        scored = self._scored
        if not isinstance(scored, Scores):
            scored = self._scored = scored()
        return scored


class Registration(ScoredPose):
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


def _scored_points(cloud: np.ndarray | PreparedCloud) -> Scored:
    if isinstance(cloud, PreparedCloud):
        return Scored(cloud.points, cloud.samples if cloud.is_mesh else None)
    return Scored(cloud)
