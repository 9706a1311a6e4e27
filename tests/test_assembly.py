"""Joining scans by made-up links, of which some are wrong."""

from types import SimpleNamespace

import numpy as np
from scipy.spatial.transform import Rotation

from o3d_lepard.plugins.multiway.assembly import assemble
from o3d_lepard.plugins.multiway.evaluation import trajectory_error
from o3d_lepard.plugins.multiway.links import Link
from o3d_lepard.plugins.multiway.pose_graph import relaxed
from o3d_lepard.poses import make_pose

NO_DOUBTS = SimpleNamespace(by_sight=lambda *_: 0, by_trial=lambda *_: 0)
PROBES, VOXEL = np.random.default_rng(0).normal(0, 1, (48, 3)), 0.2


def turn(angle):
    return make_pose(Rotation.from_euler("z", angle).as_matrix())


def circle(count):
    return [turn(2 * np.pi * k / count) @ make_pose(shift=(count / 8, 0, 0)) for k in range(count)]


def link(true, a, b, confidence, slip=0):
    """As if `b` stood `slip` places further on."""
    return Link(a, b, np.linalg.inv(true[b + slip]) @ true[a], confidence, PROBES, 500)


def chain(true, confidence):
    """From each scan back to the two before it, which does not pass for a recording's order."""
    return [link(true, b, a, confidence) for b in range(len(true)) for a in range(max(0, b - 2), b)]


def error(group, true):
    return trajectory_error(list(group.values()), [true[k] for k in group])


def test_one_confident_wrong_edge_does_not_fold_the_model():
    true = circle(12)
    (group,), kept, _ = assemble(12, [link(true, 1, 10, 1.0, -8), *chain(true, 0.95)], VOXEL, NO_DOUBTS)
    assert error(group, true) < 1e-6
    assert (1, 10) not in [own[:2] for own in kept]


def seeing(true):
    return SimpleNamespace(by_sight=lambda a, b: 10 * (error(a | b, true) > 0.1), by_trial=lambda *_: 0)


def repeating(true, confidence):
    return [link(true, a, b, confidence, -20) for a in (2, 3) for b in (22, 23)]


def test_sure_links_outweigh_many_less_sure_ones():
    true = circle(30)
    (group,) = assemble(30, repeating(true, 0.93) + chain(true, 0.995), VOXEL, NO_DOUBTS).groups
    assert error(group, true) < 1e-6


def test_a_place_that_repeats_exactly_gives_no_whole_and_undisputed_wrong_model():
    true = circle(30)
    for doubts in NO_DOUBTS, seeing(true):
        groups, _, disputes = assemble(30, repeating(true, 1.0) + chain(true, 0.995), VOXEL, doubts)
        assert disputes or len(groups) > 1 or error(groups[0], true) < 1e-6


def test_a_recordings_order_outweighs_a_place_that_repeats():
    true = circle(30)
    links = repeating(true, 1.0)
    (group,) = assemble(30, links + [link(true, k, k + 1, 0.9) for k in range(29)], VOXEL, NO_DOUBTS).groups
    assert error(group, true) < 1e-6


def test_sight_decides_between_two_joins():
    true = circle(8)
    links = [own for own in chain(true, 1.0) if (own.source < 4) == (own.target < 4)]
    links += [link(true, 3, 4, 0.95), link(true, 0, 7, 0.96, -5)]
    assert len(assemble(8, links, VOXEL, NO_DOUBTS).groups) == 2
    (group,) = assemble(8, links, VOXEL, seeing(true)).groups
    assert error(group, true) < 1e-6


def test_a_long_loop_that_has_drifted_closes():
    true = circle(120)
    links = [*chain(true, 1.0), link(true, 0, 119, 0.995)]
    links = [
        own._replace(pose=turn(0.0015 * (own.target < own.source) * (own.target - own.source)) @ own.pose)
        for own in links
    ]
    (group,), kept, _ = assemble(120, links, VOXEL, NO_DOUBTS)
    assert error(relaxed(group, kept, VOXEL), true) < 0.05 < 0.5 < error(group, true)
