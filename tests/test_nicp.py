import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from o3d_lepard.deformable import nicp
from o3d_lepard.deformable.graph import build_graph
from o3d_lepard.lightning_modules import metrics
from o3d_lepard.lightning_modules.networks.warping import locally_consistent
from o3d_lepard.matches import PointMatches
from o3d_lepard.poses import move_each
from o3d_lepard.sheet import Sheet

SPACING = 0.25


def tube(rng, y):
    """Of radius 1 and length 12, along x."""
    angles = rng.uniform(0, 2 * np.pi, 20_000)
    return np.c_[rng.uniform(0, 12, len(angles)), y + np.cos(angles), np.sin(angles)]


def misses(points, motion, is_seen):
    """After N-ICP from the identity, with exact matches where the target sees the shape."""
    source = Sheet(points, SPACING)
    seen, graph = source.points[is_seen(source.points)], build_graph(source.points, SPACING, 1.4)
    matches = PointMatches(seen[::4], motion(seen[::4]), np.ones(len(seen[::4])))
    start = np.tile(np.eye(4), (len(graph.nodes), 1, 1))
    poses = nicp.blended_poses(graph, nicp.solve(graph, start, source, Sheet(motion(seen), SPACING), matches))
    return np.linalg.norm(move_each(source.points, poses) - motion(source.points), axis=1)


def test_limbs_that_lie_close_can_part(rng):
    def scissors(points):
        return points + np.outer(np.sign(points[:, 1]), (0, 0, 0.8))

    assert misses(np.r_[tube(rng, 1.3), tube(rng, -1.3)], scissors, lambda p: p[:, 0] > -1).max() < 0.15


def test_unseen_parts_follow_their_neighbours_even_if_loose(rng):
    points = np.r_[tube(rng, 0), tube(rng, 4) * (0.3, 1, 1)]
    turn = Rotation.from_rotvec((0.2, 0.1, 0.15)).apply
    assert misses(points, turn, lambda p: (p[:, 0] < 6) & (p[:, 1] < 2)).max() < 0.15


def test_a_bend_is_followed(rng):
    def bend(points):
        return Rotation.from_rotvec(np.outer(points[:, 0] - 6, (0, 0, 0.04))).apply(
            points - (6, 0, 0)
        ) + np.array([6, 0, 0])

    assert misses(tube(rng, 0), bend, lambda p: p[:, 0] > -1).mean() < 0.08


def test_outlier_rejection_keeps_two_parts_that_move_apart_even_if_one_is_unsure(rng):
    source = np.r_[tube(rng, 0)[:200], tube(rng, 20)[:200]]
    target = np.r_[source[:200], Rotation.from_rotvec((0, 0, 2)).apply(source[200:])]
    wrong = rng.random(400) < 0.3
    target[wrong] = rng.choice(target, wrong.sum()) + rng.normal(0, 3, (wrong.sum(), 3))
    ends = (torch.tensor(own)[None] for own in (source, target, np.repeat([0.6, 0.04], 200)))
    weights = locally_consistent(*ends)[0].numpy()
    assert weights[~wrong].min() > 0.1
    assert np.mean(weights[wrong] < 0.06) > 0.9


def test_the_flow_metrics_count_as_defined():
    points = torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0], [3, 0, 0]])
    places = points + torch.tensor([0, 1, 0]) * torch.tensor([[0.1], [0.1], [0.1], [4]])
    warped = places + torch.tensor([0, 0, 1]) * torch.tensor([[0.01], [0.03], [0.08], [0.08]])
    # The last point is within 2.5% of its long flow.
    assert_allclose(metrics.FlowScores()(points, warped, places), [0.05, 0.5, 0.75], atol=1e-6)
    assert metrics.NonRigidMatchRecall()(points, warped, points, places) == pytest.approx(0.5)
