"""The published Lepard's view of its clouds: four levels, stacked, with the neighbours inside a radius."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.points import finite_rows
from o3d_lepard.voxels import cell_keys

LEVELS = 4
MATCHED_LEVEL = 2
RADIUS = 2.5  # in cells
MOST_POINTS = 30_000  # per cloud


class RadiusPyramid[Array](NamedTuple):
    """Tables list rows of the stack, nearest first, and are padded with the number of its points."""

    points: Sequence[Array]  # by level
    neighbours: Sequence[Array]  # by level, within it
    pools: Sequence[Array]  # from each level but the first, into the one before
    parents: Array  # from the matched level, into the last
    matched_rows: Sequence[Array]  # by cloud, in the matched level

    def named(self) -> dict[str, Array]:
        """Flat, as the graph takes it."""
        fields = {name: getattr(self, name) for name in ("points", "neighbours", "pools", "matched_rows")}
        flat = {f"{name}_{k}": array for name, arrays in fields.items() for k, array in enumerate(arrays)}
        return flat | {"parents": self.parents}


def input_level(points: np.ndarray, cell: float, rng: np.random.Generator) -> np.ndarray:
    """The rows for the first level: all of a cloud that is about as sparse as `cell`, else one to a cell."""
    rows = rng.permutation(finite_rows(points))
    firsts = np.unique(cell_keys(points[rows], cell), return_index=True)[1]
    return np.sort((rows if len(rows) < 2.5 * len(firsts) else rows[np.sort(firsts)])[:MOST_POINTS])


def build_radius_pyramid(
    clouds: Sequence[np.ndarray], cell: float, limits: Sequence[int], threads: int = 1
) -> RadiusPyramid[np.ndarray]:
    """From clouds that are already thinned to about `cell`. `limits` are the most neighbours, by level."""
    levels = [[np.asarray(cloud, np.float32) for cloud in clouds]]
    for level in range(1, LEVELS):
        levels.append([_subsample(cloud, np.float32(cell * 2**level)) for cloud in levels[-1]])
    trees = [[KDTree(cloud, balanced_tree=False) for cloud in level] for level in levels]

    def table(queries: int, searched: int, limit: int) -> np.ndarray:
        return _table(levels[queries], trees[searched], RADIUS * cell * 2**searched, limit, threads)

    sizes = [len(cloud) for cloud in levels[MATCHED_LEVEL]]
    return RadiusPyramid(
        points=[np.concatenate(level) for level in levels],
        neighbours=[table(level, level, limits[level]) for level in range(LEVELS)],
        pools=[table(level + 1, level, limits[level]) for level in range(LEVELS - 1)],
        parents=table(MATCHED_LEVEL, MATCHED_LEVEL + 1, 1)[:, 0],
        matched_rows=np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]),
    )


def select_matches(confidence: np.ndarray, least: float, mutual: bool) -> np.ndarray:
    """K x 2 places in the matrix of confidences."""
    chosen = confidence > least
    if mutual:
        chosen &= (confidence == confidence.max(0)) & (confidence == confidence.max(1, keepdims=True))
    return np.argwhere(chosen)


def _subsample(points: np.ndarray, cell: np.float32) -> np.ndarray:
    """In single precision and from this corner, so that points on an edge fall as the authors' do."""
    corner = np.floor(points.min(0) * (1 / cell)) * cell
    cells = np.floor((points - corner) / cell).astype(np.int64).T + 1
    labels = np.unique(np.ravel_multi_index(tuple(cells), cells.max(1) + 1), return_inverse=True)[1]
    sums = np.zeros((labels.max() + 1, 3), np.float32)
    np.add.at(sums, labels, points)
    return sums * (1 / np.bincount(labels)[:, None]).astype(np.float32)


def _table(
    queries: list[np.ndarray], trees: list[KDTree], radius: float, limit: int, threads: int
) -> np.ndarray:
    starts = np.cumsum([0, *(tree.n for tree in trees)])
    parts = []
    for points, tree, start in zip(queries, trees, starts[:-1], strict=True):
        found = tree.query(points, range(1, limit + 1), distance_upper_bound=radius, workers=threads)[1]
        parts.append(np.where(found < tree.n, found + start, starts[-1]))
    table = np.concatenate(parts)
    # A column of nothing but padding would put a zero into every row's max-pool.
    return np.ascontiguousarray(table[:, : max(1, (table < starts[-1]).any(0).sum())])
