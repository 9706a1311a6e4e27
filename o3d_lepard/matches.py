"""Matches between two clouds, and what PointDSC is given of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from o3d_lepard.errors import InputError
from o3d_lepard.surface import VoxelSizes

BUDGETS = 4096, 1152, 352  # points per cloud; a plugin matches the first, and the others judge its poses
FEWEST_ROWS = 48  # the graphs pick fixed numbers of neighbours, so fewer matches are padded
NEIGHBOURS = 16
LEPARD_MATCHES = 192  # of one look's, the most that are worth estimating from
LEPARD_INLIER = 1.05  # in coarse voxels
REMATCHES = 2  # of a shape that bends, each after a warp by the matches before
_FARTHEST = 1e6  # in inlier distances; the square of a far stray would overflow single precision
_BLOCK = 1 << 18  # distances between descriptors at a time, so that they stay in the cache

type Tensors = dict[str, np.ndarray]


class Matches(NamedTuple):
    pairs: np.ndarray  # K x 2: rows of the given source and target, the most confident first
    confidences: np.ndarray


class PointMatches(NamedTuple):
    """The two ends of each match (K x 3), and its confidence from 0 to 1."""

    source: np.ndarray
    target: np.ndarray
    confidence: np.ndarray

    @classmethod
    def joined(cls, parts: Iterable[PointMatches]) -> PointMatches:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def rows(self, rows: np.ndarray) -> PointMatches:
        return PointMatches(*(field[rows] for field in self))

    def best(self, count: int | None) -> PointMatches:
        return self.rows(self.best_rows(count))

    def best_rows(self, count: int | None) -> np.ndarray:
        """The most confident first. Equals are shuffled, so that the first few come from all over."""
        order = np.random.default_rng(0).permutation(len(self.confidence))
        return order[np.argsort(-self.confidence[order], kind="stable")[:count]]

    def squared_misses(self, pose: np.ndarray) -> np.ndarray:
        """Under one pose, or a stack of them. The coordinate comes first, which is several times faster."""
        misses = pose[..., :3, :3] @ self.source.T
        misses += pose[..., :3, 3:]
        misses -= np.ascontiguousarray(self.target.T)
        return np.einsum("...ck,...ck->...k", misses, misses)


class Look(NamedTuple):
    """One pass of a matcher over a pair, on one voxel grid."""

    matches: PointMatches  # between the two centred surfaces
    distance: float  # within which one of them is right
    voxels: VoxelSizes
    encodings: tuple[Tensors, ...] = ()  # Lepard's, for a second match


class MatchGraph[Array](NamedTuple):
    """Centred matches in units of the inlier distance, each with those that are nearest at both ends."""

    source: Array
    target: Array
    confidence: Array
    neighbours: Array


def checked_pairs(given: ArrayLike, source_size: int, target_size: int) -> np.ndarray:
    """A K x 2 copy of rows of two clouds."""
    try:
        pairs = np.asarray(given)
    except ValueError as error:
        raise InputError("matches must be K x 2 whole numbers, and these rows differ in length") from error
    if pairs.size and (pairs.dtype.kind not in "iu" or pairs.shape[1:] != (2,)):
        raise InputError(f"matches must be K x 2 whole numbers, not {pairs.dtype} of shape {pairs.shape}")
    pairs = pairs.reshape(-1, 2)
    for side, rows, size in zip(("source", "target"), pairs.T, (source_size, target_size), strict=True):
        if len(bad := np.flatnonzero((rows < 0) | (rows >= size))):
            raise InputError(f"match {bad[0]} is out of range: {side} row {rows[bad[0]]}, of {size:,} points")
    return pairs.astype(np.int32)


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


def nearest_descriptors(queries: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """For each query (N x D), the row of its nearest choice. In 33 dimensions this beats a tree."""
    centre = choices.mean(0)
    scale = np.abs(choices - centre).max() or 1.0
    queries, choices = (queries - centre) / scale, (choices - centre) / scale
    left = np.c_[queries, np.ones(len(queries))].astype(np.float32)
    right = np.c_[-2 * choices, np.vecdot(choices, choices)].T.astype(np.float32, order="C")
    step = max(64, _BLOCK // len(choices))
    return np.concatenate([(left[at : at + step] @ right).argmin(1) for at in range(0, len(left), step)])
