"""Open3D's result, with what we add to it."""

from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import open3d as o3d
from scipy.spatial import KDTree

from o3d_lepard.points import finite_rows
from o3d_lepard.poses import move
from o3d_lepard.verdict import Verdict
from o3d_lepard.voxels import cell_keys


class Scores(NamedTuple):
    fitness: float
    inlier_rmse: float
    pairs: np.ndarray


class ScoredResult(o3d.pipelines.registration.RegistrationResult):
    """`transformation` maps the source into the target.

    Open3D's three scores cover the whole clouds, which can take longer than the registration, so they are
    computed when first read. Until then the result holds on to copies of the clouds.
    """

    def __init__(
        self,
        pose: np.ndarray | None,
        clouds: tuple[np.ndarray, np.ndarray],
        distance: float,
        device: str,
        threads: int,
    ) -> None:
        """With no pose it is Open3D's empty result."""
        super().__init__()
        self.max_correspondence_distance, self.device = distance, device
        self._scored: Scores | tuple = Scores(0.0, 0.0, np.empty((0, 2), np.int32))
        if pose is not None:
            self.transformation, self._scored = pose, (*clouds, pose, distance, threads)

    @cached_property
    def fitness(self) -> float:
        return self._scores().fitness

    @cached_property
    def inlier_rmse(self) -> float:
        return self._scores().inlier_rmse

    @cached_property
    def correspondence_set(self) -> o3d.utility.Vector2iVector:
        return o3d.utility.Vector2iVector(self._scores().pairs)

    def _scores(self) -> Scores:
        scored = self._scored
        if not isinstance(scored, Scores):
            scored = self._scored = _evaluate(*scored)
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
        clouds: tuple[np.ndarray, np.ndarray],
        *,
        max_correspondence_distance: float,
        voxel_size: float,
        device: str,
        threads: int,
    ) -> None:
        super().__init__(transformation, clouds, max_correspondence_distance, device, threads)
        self.trusted, self.confidence, self.reason = verdict.trusted, verdict.confidence, verdict.reason
        self.voxel_size = voxel_size

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON; of the correspondences, only their number."""
        names = "trusted", "confidence", "reason", "fitness", "inlier_rmse", "max_correspondence_distance"
        return {
            "transformation": self.transformation.tolist(),
            **{name: getattr(self, name) for name in (*names, "voxel_size", "device")},
            "correspondences": len(self._scores().pairs),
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


def _rows_by_cell(points: np.ndarray, cell: float) -> np.ndarray:
    """The finite rows with neighbours together, in which order a large tree is several times faster."""
    rows = finite_rows(points)
    return rows[np.argsort(cell_keys(points[rows] - points[rows[0]], cell))]


def _evaluate(
    source: np.ndarray, target: np.ndarray, pose: np.ndarray, distance: float, threads: int
) -> Scores:
    """As Open3D's `evaluate_registration`, but exactly repeatable, and undisturbed by NaN rows."""
    source_rows, target_rows = (_rows_by_cell(cloud, 4 * distance) for cloud in (source, target))
    tree = KDTree(target[target_rows], balanced_tree=False, compact_nodes=False)
    gaps, nearest = tree.query(
        move(source[source_rows], pose), distance_upper_bound=distance, workers=threads
    )
    found = np.isfinite(gaps)
    pairs = np.c_[source_rows[found], target_rows[nearest[found]]].astype(np.int32)
    pairs = pairs[np.argsort(pairs[:, 0])]
    rmse = float(np.sqrt(np.square(gaps[found]).mean())) if len(pairs) else 0.0
    return Scores(len(pairs) / len(source), rmse, pairs)
