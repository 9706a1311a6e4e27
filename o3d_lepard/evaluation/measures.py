"""The papers' measures, each for one pair."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

BENCHMARK_RMSE = 0.2  # of a right pose


def inlier_ratio(places: np.ndarray, target: np.ndarray, distance: float) -> float:
    """The share of matches whose source end belongs (`places`) near their target end; 0 under three."""
    return float(np.mean(np.linalg.norm(places - target, axis=1) < distance)) if len(places) >= 3 else 0.0


def inlier_scores(kept: np.ndarray, true: np.ndarray) -> list[float]:
    """Precision, recall and F1 of the matches that are kept; each is 0 where it is undefined."""
    hits, n_kept, n_true = (int(mask.sum()) for mask in (kept & true, kept, true))
    return [hits / max(1, n_kept), hits / max(1, n_true), 2 * hits / max(1, n_kept + n_true)]


def blended(values: np.ndarray, anchors: np.ndarray, points: np.ndarray, reach: float = np.inf) -> np.ndarray:
    """At each point, its three nearest anchors' values by inverse distance. Beyond `reach` they drop out."""
    gaps, nearest = KDTree(anchors).query(points, 3)
    weights = 1 / np.where(gaps > reach, 1e10, gaps.clip(min=1e-10))
    return np.einsum("nk,nkc->nc", weights / weights.sum(1, keepdims=True), values[nearest])


def flow_recall(
    ends: tuple[np.ndarray, np.ndarray], points: np.ndarray, places: np.ndarray, distance: float = 0.04
) -> float:
    """NFMR: the share of `points` that the matches' motions carry near their true `places`."""
    if len(ends[0]) < 4:
        return 0.0
    carried = points + blended(ends[1] - ends[0], ends[0], points, reach=2.5 * distance)
    return float(np.mean(np.linalg.norm(carried - places, axis=1) < distance))


def flow_scores(warped: np.ndarray, places: np.ndarray, flow: np.ndarray, metre: float = 1.0) -> list[float]:
    """The mean end-point error, and the shares within 2.5 and 5: in cm, or in per cent of the true `flow`."""
    errors = np.linalg.norm(warped - places, axis=1)
    relative = errors / np.linalg.norm(flow, axis=1).clip(min=metre)
    return [float(errors.mean()), float(np.mean(relative < 0.025)), float(np.mean(relative < 0.05))]


def seen_by(target: np.ndarray, places: np.ndarray, distance: float) -> np.ndarray:
    """Which of the source's true places the target has a point near; at least one."""
    gaps = KDTree(target, balanced_tree=False).query(places)[0]
    return gaps <= max(distance, gaps.min())


def is_right_warp(warped: np.ndarray, places: np.ndarray, target: np.ndarray, voxel: float) -> bool:
    """Whether the points that the target sees end, on average, within a coarse voxel of their places."""
    return bool(np.linalg.norm(warped - places, axis=1)[seen_by(target, places, voxel / 2)].mean() < voxel)


def benchmark_rmse(pose: np.ndarray, truth: np.ndarray, information: np.ndarray) -> float:
    """The 3DMatch benchmark's estimate of the error over the overlap."""
    if not information[0, 0]:  # it lists no shared point, and its own script then counts a miss
        return np.inf
    error = np.linalg.inv(truth) @ pose
    twist = np.r_[error[:3, 3], Rotation.from_matrix(error[:3, :3]).as_quat(canonical=True)[:3]]
    return float(np.sqrt(max(0, twist @ information @ twist / information[0, 0])))
