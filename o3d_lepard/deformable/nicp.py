"""Non-rigid ICP: Gauss-Newton on a deformation graph's poses. Lengths are coarse voxels."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from o3d_lepard.deformable.graph import DeformationGraph
from o3d_lepard.matches import PointMatches
from o3d_lepard.poses import move_each
from o3d_lepard.sheet import Sheet

_MATCH_SCALES = 6.0, 3.0, 1.5, 1.0, 0.7  # one step each; a match that misses by more loses its pull
_SURFACE_REACHES = 0.8, 0.6, 0.4, 0.3
_STIFFNESS = 0.2
_TEARING = 0.5  # an edge that is strained by more gives way, as between limbs that touched
_TWIST = 0.05
_SURFACE_PULL = 3.0
_SURFACE_POINTS = 1400
_ALIKE_NORMALS = 0.7
_DAMPING = 1e-5  # far below the weakest edge, which must still drag a loose part along


class _Term(NamedTuple):
    """Weighted residuals (K x R), with their derivatives (K x k x R x 6) by the turn and shift of k nodes."""

    residuals: np.ndarray
    derivatives: np.ndarray
    nodes: np.ndarray


def solve(
    graph: DeformationGraph, poses: np.ndarray, source: Sheet, target: Sheet, matches: PointMatches
) -> np.ndarray:
    """Improves the nodes' poses (n x 4 x 4): on the matches first, and with nearest neighbours after."""
    anchors = KDTree(source.points).query(matches.source)[1]
    probes = np.arange(0, len(source.points), -(-len(source.points) // _SURFACE_POINTS))
    for scale in _MATCH_SCALES:
        poses = _step(graph, poses, _match_term(graph, poses, matches, anchors, scale))
    for reach in _SURFACE_REACHES:
        surface = _surface_term(graph, poses, source, probes, target, reach)
        poses = _step(graph, poses, _match_term(graph, poses, matches, anchors, _MATCH_SCALES[-1]), surface)
    return poses


def blended_poses(
    graph: DeformationGraph, poses: np.ndarray, rows: np.ndarray | slice = np.s_[:]
) -> np.ndarray:
    """For those of the surface's points."""
    return np.einsum("nk,nkij->nij", graph.shares[rows], poses[graph.followed[rows]])


def _match_term(
    graph: DeformationGraph, poses: np.ndarray, matches: PointMatches, anchors: np.ndarray, scale: float
) -> _Term:
    places, derivatives = _warped(graph, poses, matches.source, anchors)
    misses = places - matches.target
    weights = np.sqrt(matches.confidence) / (1 + np.vecdot(misses, misses) / scale**2)
    return _Term(
        misses * weights[:, None], derivatives * weights[:, None, None, None], graph.followed[anchors]
    )


def _surface_term(
    graph: DeformationGraph, poses: np.ndarray, source: Sheet, probes: np.ndarray, target: Sheet, reach: float
) -> _Term:
    places, derivatives = _warped(graph, poses, source.points[probes], probes)
    near, offsets, normals = target.nearest(places, reach)
    turned = np.matvec(blended_poses(graph, poses, probes[near])[:, :3, :3], source.normals[probes[near]])
    heights = np.vecdot(offsets, normals)
    # A point that lies beside its neighbour, not above it, is past the edge of what the target saw.
    is_above = np.vecdot(offsets, offsets) - heights**2 < target.spacing**2
    is_alike = np.abs(np.vecdot(turned, normals)) > _ALIKE_NORMALS
    weights = np.sqrt(_SURFACE_PULL) * is_above * is_alike / (1 + (2 * heights / reach) ** 2)
    along = (normals * weights[:, None])[:, None, None] @ derivatives[near]
    return _Term((heights * weights)[:, None], along, graph.followed[probes[near]])


def _rigidity_term(graph: DeformationGraph, poses: np.ndarray) -> _Term:
    own, other = graph.edges.T
    places = move_each(graph.nodes, poses)
    expected = move_each(graph.nodes[other], poses[own])
    strains = expected - places[other]
    weights = np.sqrt(_STIFFNESS * graph.stiffness / (1 + np.vecdot(strains, strains) / _TEARING**2))
    derivatives = np.stack([_by_motion(expected - places[own]), -_by_motion(np.zeros_like(strains))], 1)
    return _Term(strains * weights[:, None], derivatives * weights[:, None, None, None], graph.edges)


def _twist_term(graph: DeformationGraph, poses: np.ndarray) -> _Term:
    """A loose part hangs on one edge, about which it would be free to spin."""
    edges = graph.edges[graph.stiffness <= graph.stiffness.min(initial=1)]
    turns = poses[edges[:, 0], :3, :3] @ poses[edges[:, 1], :3, :3].mT
    twists = (turns - turns.mT)[:, [2, 0, 1], [1, 2, 0]] / 2
    derivatives = np.broadcast_to([np.eye(3, 6), -np.eye(3, 6)], (len(edges), 2, 3, 6))
    return _Term(_TWIST * twists, _TWIST * derivatives, edges)


def _warped(
    graph: DeformationGraph, poses: np.ndarray, points: np.ndarray, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Points that follow the nodes of their anchors on the surface: their places, and derivatives."""
    nodes, shares = graph.followed[anchors], graph.shares[anchors]
    by_node = move_each(points[:, None], poses[nodes])
    derivatives = _by_motion(by_node - move_each(graph.nodes, poses)[nodes]) * shares[..., None, None]
    return np.einsum("nk,nkc->nc", shares, by_node), derivatives


def _by_motion(levers: np.ndarray) -> np.ndarray:
    """... x 3 x 6: how the tip of a lever moves with a small turn and shift of its node."""
    derivatives = np.zeros((*levers.shape, 6))
    derivatives[..., [1, 2, 0], [2, 0, 1]] = levers
    derivatives[..., [2, 0, 1], [1, 2, 0]] = -levers
    derivatives[..., range(3), range(3, 6)] = 1
    return derivatives


def _step(graph: DeformationGraph, poses: np.ndarray, *terms: _Term) -> np.ndarray:
    size = 6 * len(poses)
    normal, gradient = _DAMPING * sparse.eye_array(size).tobsr((6, 6)), np.zeros(size)
    for residuals, derivatives, nodes in (_rigidity_term(graph, poses), _twist_term(graph, poses), *terms):
        starts = np.arange(len(nodes) + 1) * nodes.shape[1]
        blocks = derivatives.reshape(-1, *derivatives.shape[2:])
        if len(blocks):
            jacobian = sparse.bsr_array((blocks, nodes.ravel(), starts), (residuals.size, size))
            transposed = jacobian.T
            normal, gradient = normal + transposed @ jacobian, gradient + transposed @ residuals.ravel()
    factors = splu(normal.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    turns, shifts = np.hsplit(factors.solve(-gradient).reshape(-1, 6), 2)
    stepped = poses.copy()
    stepped[:, :3, :3] = Rotation.from_rotvec(turns).as_matrix() @ poses[:, :3, :3]
    stepped[:, :3, 3] = move_each(graph.nodes, poses) + shifts - np.matvec(stepped[:, :3, :3], graph.nodes)
    return stepped
