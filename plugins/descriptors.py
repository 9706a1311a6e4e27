"""Matches from any descriptor, by the rules of Open3D's `correspondences_from_features`."""

from typing import Any

import numpy as np
import open3d as o3d

from o3d_lepard.errors import InputError
from o3d_lepard.nearest_descriptors import nearest_descriptors

MOST_FEATURES = 300_000  # per cloud: each is compared with each
_LEAST_MUTUAL_SHARE = 0.1


def match_descriptors(features: tuple[Any, Any], sizes: tuple[int, int], mutual: bool) -> np.ndarray:
    """K x 2 rows. As in Open3D, a mutual filter that would leave under a tenth is not applied."""
    if not isinstance(mutual, bool | np.bool | int):
        raise InputError(f"mutual_filter must be True or False, not {mutual!r}")
    source, target = map(_checked, ("source_feature", "target_feature"), features, sizes, strict=True)
    if source.shape[1] != target.shape[1]:
        raise InputError(
            f"source_feature has {source.shape[1]} dimensions, and target_feature {target.shape[1]}"
        )
    pairs = np.c_[np.arange(len(source)), nearest_descriptors(source, target)]
    if mutual:
        chosen, places = np.unique(pairs[:, 1], return_inverse=True)
        returned = nearest_descriptors(target[chosen], source)[places] == pairs[:, 0]
        if returned.sum() >= int(_LEAST_MUTUAL_SHARE * len(pairs)):
            return pairs[returned]
    return pairs


def _checked(name: str, feature: Any, points: int) -> np.ndarray:
    if isinstance(feature, o3d.pipelines.registration.Feature):
        feature = feature.data.T
    elif isinstance(feature, o3d.core.Tensor):
        feature = feature.cpu().numpy()
    try:
        rows = np.asarray(feature, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be Open3D's Feature or an array of numbers") from error
    if rows.ndim != 2 or len(rows) != points or not rows.size:
        raise InputError(
            f"{name} must describe the cloud's {points:,} points, a row each; it has {rows.shape}"
        )
    if points > MOST_FEATURES:
        raise InputError(f"{name} describes more than {MOST_FEATURES:,} points; thin the cloud first")
    if len(bad := np.flatnonzero(~np.isfinite(rows).all(1))):
        raise InputError(f"{name} is NaN or infinite for {len(bad):,} points, of which the first is {bad[0]}")
    return rows
