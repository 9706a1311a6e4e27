"""What PointDSC is given of the matches."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.matches import PointMatches

FEWEST_ROWS = 48  # the graphs pick fixed numbers of neighbours, so fewer matches are padded
NEIGHBOURS = 16
_FARTHEST = 1e6  # in inlier distances; the square of a far stray would overflow single precision


class MatchGraph[Array](NamedTuple):
    """Centred matches in units of the inlier distance, each with those that are nearest at both ends."""

    source: Array
    target: Array
    confidence: Array
    neighbours: Array


def build_match_graph(matches: PointMatches, distance: float, threads: int = 1) -> MatchGraph[np.ndarray]:
    """From matches that are already centred and thinned."""
    ends = (np.c_[matches.source, matches.target] / distance).clip(-_FARTHEST, _FARTHEST)
    # Padding lies far off, and keeps its distance to nothing.
    padding = (
        (np.abs(ends).max() + 1) * np.arange(10, 10 + FEWEST_ROWS - len(ends))[:, None] * [1, 0, 0, 0, 2, 0]
    )
    ends, confidence = np.r_[ends, padding], np.r_[matches.confidence, np.zeros(len(padding))]
    neighbours = KDTree(ends, balanced_tree=False).query(ends, NEIGHBOURS + 1, workers=threads)[1]
    source, target = ends[:, :3].astype(np.float32), ends[:, 3:].astype(np.float32)
    return MatchGraph(source, target, confidence.astype(np.float32), neighbours[:, 1:])
