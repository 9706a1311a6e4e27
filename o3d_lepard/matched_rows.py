"""From matched places on two surfaces to rows of the clouds that the user gave."""

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.matches import Matches, PointMatches
from o3d_lepard.parallel import both
from o3d_lepard.points import finite_rows


def matched_rows(
    source: PreparedCloud, target: PreparedCloud, found: PointMatches | None, threads: int
) -> Matches:
    """In the same order, and with no pair twice."""
    if found is None:
        return Matches(np.empty((0, 2), np.int32), np.empty(0))
    rows = both(
        lambda: _nearest_rows(source, found.source), lambda: _nearest_rows(target, found.target), threads
    )
    pairs = np.stack(rows, 1).astype(np.int32)
    first = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
    return Matches(pairs[first], found.confidence[first])


def _nearest_rows(cloud: PreparedCloud, places: np.ndarray) -> np.ndarray:
    rows = finite_rows(cloud.points)
    tree = KDTree(cloud.points[rows], leafsize=64, balanced_tree=False, compact_nodes=False)
    return rows[tree.query(places + cloud.surface.centre)[1]]
