"""Matches between two clouds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from o3d_lepard.errors import InputError
from o3d_lepard.surface import VoxelSizes

BUDGETS = 4096, 1152, 352  # points per cloud; a plugin matches the first, and the others judge its poses
LEPARD_MATCHES = 192  # of one look's, the most that are worth estimating from
LEPARD_INLIER = 1.05  # in coarse voxels
REMATCHES = 2  # of a shape that bends, each after a warp by the matches before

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
