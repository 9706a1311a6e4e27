"""How likely a warp is to be right, as a whole and point by point: two logistic models of its evidence."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from o3d_lepard.deformable.fitting import Fit
from o3d_lepard.errors import ModelError
from o3d_lepard.sheet import every_nth

_POINT = "point_"  # begins the names of the second model's weights

# Lengths in coarse voxels.
_MISSES = {"first": 1.2, "last": 0.7}  # within which a match agrees with the warp
_SURROUNDINGS = {"near": 1.0, "around": 3.0}
_FLUSH = 0.1
_WORST_MISS = 8.0


def evidence(fit: Fit) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """For the whole warp, and for each point of the source's surface."""
    points, warped = fit.source.points, fit.warped
    whole: dict[str, Any] = {"constant": 1.0, "rigid": float(fit.is_rigid)}
    each = {}
    for stage, matches in fit.matching._asdict().items():
        misses = fit.misses(*matches[:2])
        votes = matches.confidence[:, None] * np.c_[misses < _MISSES[stage], misses >= _MISSES[stage]]
        whole[f"{stage}_for"], whole[f"{stage}_against"] = np.log(votes.sum(0) + 0.3)
        # A limb that is far out of place costs more than its few, weak matches suggest.
        weights = np.sqrt(matches.confidence) + 1e-9
        whole[f"{stage}_miss"] = np.log(np.average(misses.clip(max=_WORST_MISS), weights=weights) + 0.1)
        for name, width in _SURROUNDINGS.items():
            local = _nearby_sums(points / (2 * width), matches.source / (2 * width), votes)
            each[f"{stage}_{name}_for"], each[f"{stage}_{name}_against"] = np.log(local.T + 0.02)
    near, offsets, normals = fit.target.nearest(warped, 2.0)
    gaps, heights = np.full((2, len(points)), 2.0)
    gaps[near], heights[near] = np.linalg.norm(offsets, axis=1), np.abs(np.vecdot(offsets, normals))
    seen = gaps < fit.target.spacing
    covered = (
        KDTree(warped, balanced_tree=False).query(every_nth(fit.target.points, 600))[0] < fit.target.spacing
    )
    strain = _strain(points, warped)
    whole |= {
        "seen": seen.mean(),
        "covered": covered.mean(),
        "flush": np.log((np.sum(seen & (heights < _FLUSH)) + 10) / (seen.sum() + 20)),
        "backed": np.sum(seen & (each["first_around_for"] > 0)) / (seen.sum() + 20),
        "strain": np.log(strain.mean() + 0.01),
    }
    each |= {"gap": np.log(gaps + 0.1), "height": np.log(heights + 0.03), "own_strain": np.log(strain + 0.02)}
    each |= {name: np.full(len(points), value) for name, value in whole.items()}
    return whole, {_POINT + name: values for name, values in each.items()}


def probability(known: Mapping[str, Any], weights: Mapping[str, float]) -> Any:
    if missing := known.keys() - weights.keys():
        raise ModelError(
            f"the model's verdict has no weight for {min(missing)}; export it again with --calibrate"
        )
    return expit(sum(weights[name] * values for name, values in known.items()))


def _nearby_sums(points: np.ndarray, places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Of the values at the places, each weighed by 1 less its squared distance from the point."""
    rows = np.c_[points, 1 - np.vecdot(points, points), np.ones(len(points))]
    columns = np.c_[2 * places, np.ones(len(places)), -np.vecdot(places, places)]
    nearness = rows.astype(np.float32) @ columns.astype(np.float32).T
    return np.maximum(nearness, 0, out=nearness) @ values.astype(np.float32)


def _strain(points: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """By what share the distances to a point's neighbours change."""
    before, nearest = KDTree(points, balanced_tree=False).query(points, 7)
    after = np.linalg.norm(warped[nearest.clip(max=len(points) - 1)] - warped[:, None], axis=2)
    return np.nan_to_num(np.abs(after[:, 1:] / before[:, 1:] - 1)).clip(max=1).mean(1)
