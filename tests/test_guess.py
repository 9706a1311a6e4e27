import numpy as np
import pytest
from helpers import gap
from scipy.spatial.transform import Rotation

import o3d_lepard
from o3d_lepard.poses import make_pose, move, random_rotation, uncentred

STEP = make_pose(shift=(9, 0, 0))


def nudged(pose, points, degrees, shift):
    turn = Rotation.from_rotvec([0.6 * degrees, 0, 0.8 * degrees], degrees=True).as_matrix()
    return pose @ uncentred(make_pose(turn, (0, shift, 0)), points.mean(0), points.mean(0))


def no_matches(source, target, voxel):
    return np.empty((0, 2), int), []


def test_a_guess_needs_no_matches(room):
    source, target, truth = room
    result = o3d_lepard.register(source, target, init=nudged(truth, source, 8, 0.2), matcher=no_matches)
    assert gap(source, result.transformation, truth) < 0.01
    start = nudged(truth, source, 2, 0.05)
    result = o3d_lepard.register(move(source, start), target, matcher=no_matches)
    assert gap(source, result.transformation @ start, truth) < 0.01


def test_a_wrong_guess_loses(room, rng):
    source, target, truth = room
    result = o3d_lepard.register(source, target, init=make_pose(random_rotation(rng)))
    assert result.trusted
    assert gap(source, result.transformation, truth) < 0.01


@pytest.mark.parametrize("step", [np.eye(4), STEP])
def test_in_a_repeated_place_the_guess_decides(room, step):
    source, target, truth = room
    twice, init = np.r_[target, move(target, STEP)], nudged(step @ truth, source, 2, 0.05)
    arrived = o3d_lepard.register(move(source, init), twice)
    assert gap(source, arrived.transformation @ init, step @ truth) < 0.02
    bounded = o3d_lepard.register(source, twice, init=nudged(step @ truth, source, 40, 1), within=(60, 2))
    assert bounded.trusted
    assert gap(source, bounded.transformation, step @ truth) < 0.02


@pytest.mark.parametrize(("degrees", "shift"), [(90, 0), (0, 1.5), (7, 0.01)])
def test_no_pose_beyond_the_bounds_is_returned(room, degrees, shift):
    source, target, truth = room
    init = nudged(truth, source, degrees, shift)
    result = o3d_lepard.register(source, target, init=init, within=(5, 0.2))
    assert not result.trusted
    assert "further from init" in result.reason
    for pose in result.transformation, *result.rivals:
        assert Rotation.from_matrix(pose[:3, :3] @ init[:3, :3].T).magnitude() <= np.radians(5)
        assert gap([source.mean(0)], pose, init) <= 0.2


def test_a_guess_with_rounded_digits_serves_at_map_coordinates(room):
    source, target, truth = room
    site = make_pose(shift=(4.5e5, 5.4e6, 300))
    init = (site @ truth @ np.linalg.inv(site)).round(9)
    result = o3d_lepard.register(move(source, site), move(target, site), init=init, within=(1, 0.1))
    assert result.trusted
    assert gap(source, np.linalg.inv(site) @ result.transformation @ site, truth) < 0.01
