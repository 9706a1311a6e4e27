"""Open3D's scores for a pose, but exactly repeatable, and undisturbed by NaN rows."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.points import finite_rows
from o3d_lepard.poses import move
from o3d_lepard.voxels import cell_keys


class Scored(NamedTuple):
    points: np.ndarray
    on_faces: np.ndarray | None = None  # a mesh's


class Scores(NamedTuple):
    fitness: float
    inlier_rmse: float
    pairs: np.ndarray
    information: np.ndarray


NO_SCORES = Scores(0.0, 0.0, np.empty((0, 2), np.int32), np.zeros((6, 6)))


def score(
    source: Scored, target: Scored, pose: np.ndarray, distance: float, threads: int, most: int | None = None
) -> Scores:
    """A mesh's pairs name its vertices. Its other scores are of its faces, where vertices may be few."""
    if most and len(source.points) > most:
        source = source._replace(points=np.random.default_rng(0).choice(source.points, most, replace=False))
    scores = _evaluate(source.points, target.points, pose, distance, threads)
    if source.on_faces is None and target.on_faces is None:
        return scores
    own, other = (points if on_faces is None else on_faces for points, on_faces in (source, target))
    return _evaluate(own, other, pose, distance, threads)._replace(pairs=scores.pairs)


def _evaluate(
    source: np.ndarray, target: np.ndarray, pose: np.ndarray, distance: float, threads: int
) -> Scores:
    source_rows, target_rows = (_rows_by_cell(cloud, 4 * distance) for cloud in (source, target))
    tree = KDTree(target[target_rows], balanced_tree=False, compact_nodes=False)
    gaps, nearest = tree.query(
        move(source[source_rows], pose), distance_upper_bound=distance, workers=threads
    )
    found = np.isfinite(gaps)
    pairs = np.c_[source_rows[found], target_rows[nearest[found]]].astype(np.int32)
    pairs = pairs[np.argsort(pairs[:, 0])]
    rmse = float(np.sqrt(np.square(gaps[found]).mean())) if len(pairs) else 0.0
    return Scores(len(pairs) / len(source), rmse, pairs, information_matrix(target[pairs[:, 1]]))


def _rows_by_cell(points: np.ndarray, cell: float) -> np.ndarray:
    """The finite rows with neighbours together, in which order a large tree is several times faster."""
    rows = finite_rows(points)
    return rows[np.argsort(cell_keys(points[rows] - points[rows[0]], cell))]


def information_matrix(points: np.ndarray) -> np.ndarray:
    """Open3D's: for a small turn about the target's origin, and then a shift."""
    moments, lever = points.T @ points, np.cross(np.eye(3), points.sum(0))
    return np.block([[np.trace(moments) * np.eye(3) - moments, lever], [lever.T, len(points) * np.eye(3)]])
