"""What `register` returns."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import open3d as o3d
from scipy.spatial import KDTree

from o3d_lepard.poses import move
from o3d_lepard.verdict import Verdict
from o3d_lepard.voxels import cell_keys


class Scores(NamedTuple):
    fitness: float
    inlier_rmse: float
    pairs: np.ndarray


class RegistrationResult(o3d.pipelines.registration.RegistrationResult):
    """Open3D's result, with a verdict. `transformation` maps the source into the target.

    Open3D's three scores cover the whole clouds, which can take longer than the registration, so they are
    computed when first read. Until then the result holds on to copies of the clouds.
    """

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
        super().__init__()
        self.transformation = transformation
        self.trusted, self.confidence, self.reason = verdict.trusted, verdict.confidence, verdict.reason
        self.max_correspondence_distance = max_correspondence_distance
        self.voxel_size, self.device = voxel_size, device
        self._scored: Scores | tuple = (*clouds, transformation, max_correspondence_distance, threads)

    @cached_property
    def fitness(self) -> float:
        return self._scores().fitness

    @cached_property
    def inlier_rmse(self) -> float:
        return self._scores().inlier_rmse

    @cached_property
    def correspondence_set(self) -> o3d.utility.Vector2iVector:
        return o3d.utility.Vector2iVector(self._scores().pairs)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON; of the correspondences, only their number."""
        names = "trusted", "confidence", "reason", "fitness", "inlier_rmse", "max_correspondence_distance"
        return {
            "transformation": self.transformation.tolist(),
            **{name: getattr(self, name) for name in (*names, "voxel_size", "device")},
            "correspondences": len(self._scores().pairs),
        }

    def _scores(self) -> Scores:
        scored = self._scored
        if not isinstance(scored, Scores):
            scored = self._scored = _evaluate(*scored)
        return scored

    # Open3D's own result does not pickle, and its copies are of the base class.

    def __reduce__(self) -> tuple:
        state = vars(self) | {"_scored": self._scores(), "transformation": np.array(self.transformation)}
        state.pop("correspondence_set", None)
        return _restore, (state,)

    def __copy__(self) -> RegistrationResult:
        return _restore(*self.__reduce__()[1])

    def __deepcopy__(self, memo: dict) -> RegistrationResult:
        return self.__copy__()  # the arrays that the two share are never written to

    def __repr__(self) -> str:
        return (
            f"RegistrationResult with trusted={self.trusted} ({self.reason}), fitness={self.fitness:.4g}, "
            f"inlier_rmse={self.inlier_rmse:.4g}. Access transformation to get the result."
        )


def _restore(state: dict[str, Any]) -> RegistrationResult:
    result = RegistrationResult.__new__(RegistrationResult)
    o3d.pipelines.registration.RegistrationResult.__init__(result)
    for name, value in state.items():
        setattr(result, name, value)
    return result


def finite_rows(points: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.isfinite(points).all(1))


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
