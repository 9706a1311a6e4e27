"""A deformation graph: nodes on a surface, each with a pose that the points near it follow."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from o3d_lepard.voxels import cell_labels

_LINKS = 8  # per point, along the surface
_LONGEST_LINK = 1.8  # in the points' spacing
_FEWEST_MEMBERS = 3  # of a node
_FOLLOWED = 4  # nodes per point
_EDGES = 6  # per node
_WEAKEST_EDGE = 0.03


class DeformationGraph(NamedTuple):
    nodes: np.ndarray  # n x 3
    edges: np.ndarray  # E x 2, in both directions
    stiffness: np.ndarray  # E
    followed: np.ndarray  # N x 4: each point's nodes
    shares: np.ndarray  # N x 4


def build_graph(points: np.ndarray, spacing: float, cell: float) -> DeformationGraph:
    """With nodes about a `cell` apart. Distances run along the surface, so that close limbs can part."""
    links = _surface_links(points, spacing)
    rows = _node_rows(points, links, cell)
    # A jump through the air counts as a long way, but it keeps loose parts with their neighbours.
    along = csgraph.dijkstra(links, directed=False, indices=rows, limit=4 * cell)
    distances = np.minimum(along, 2 * cdist(points[rows], points) + 1.5 * cell).T / cell
    followed = _nearest_columns(distances, _FOLLOWED)
    squares = np.take_along_axis(distances, followed, 1) ** 2
    shares = np.exp(-2 * (squares - squares.min(1, keepdims=True)))
    between = distances[rows]
    joined = csgraph.minimum_spanning_tree(between).toarray() > 0
    np.put_along_axis(joined, _nearest_columns(between, _EDGES + 1), True, 1)
    np.fill_diagonal(joined, False)
    edges = np.argwhere(joined | joined.T)
    stiffness = np.exp(-(between[*edges.T] ** 2) / 2).clip(min=_WEAKEST_EDGE)
    return DeformationGraph(points[rows], edges, stiffness, followed, shares / shares.sum(1, keepdims=True))


def _surface_links(points: np.ndarray, spacing: float) -> sparse.coo_array:
    gaps, nearest = KDTree(points).query(points, _LINKS + 1, distance_upper_bound=_LONGEST_LINK * spacing)
    rows, ranks = np.nonzero(np.isfinite(gaps) & (gaps > 0))
    return sparse.coo_array((gaps[rows, ranks], (rows, nearest[rows, ranks])), (len(points),) * 2)


def _node_rows(points: np.ndarray, links: sparse.coo_array, cell: float) -> np.ndarray:
    """The middle point of each connected piece of each cell."""
    cells = cell_labels(points, cell)
    inside = cells[links.row] == cells[links.col]
    within = sparse.coo_array((links.data[inside], (links.row[inside], links.col[inside])), links.shape)
    pieces = csgraph.connected_components(within, directed=False)[1]
    sizes = np.bincount(pieces)
    middles = np.stack([np.bincount(pieces, own) / sizes for own in points.T], 1)
    order = np.lexsort([np.linalg.norm(points - middles[pieces], axis=1), pieces])
    return order[(np.cumsum(sizes) - sizes)[sizes >= min(_FEWEST_MEMBERS, np.median(sizes[pieces]))]]


def _nearest_columns(distances: np.ndarray, count: int) -> np.ndarray:
    count = min(count, distances.shape[1])
    return np.argpartition(distances, count - 1, axis=1)[:, :count]
