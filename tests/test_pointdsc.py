"""The shipped PointDSC in place of Open3D's RANSAC."""

import copy
import inspect
import pickle
import re

import numpy as np
import open3d as o3d
import pytest
from helpers import cloud, gap
from numpy.testing import assert_allclose, assert_array_equal

from o3d_lepard import InputError
from o3d_lepard.evaluation import datasets, peers, scoring
from o3d_lepard.plugins import registration_pointdsc_based_on_correspondence as from_matches
from o3d_lepard.plugins import registration_pointdsc_based_on_feature_matching as from_features
from o3d_lepard.poses import make_pose, move, random_rotation, rescale, rotation_error

registration = o3d.pipelines.registration
VOXEL, DISTANCE = 0.06, 0.09


@pytest.fixture(scope="module")
def described(room):
    """Two thinned clouds, and their FPFH features."""
    clouds = [peers.with_normals(np.array(points), VOXEL) for points in room[:2]]
    return *clouds, *(peers.fpfh(own, VOXEL) for own in clouds)


@pytest.fixture(scope="module")
def result(described):
    return from_features(*described, False, DISTANCE)


def planted(rng, points, count, share, noise=0.01):
    """A source, a target, matches of which the first `share` are right, and the pose."""
    source, pose = rng.normal(rng.choice(points, count), 0.01), make_pose(random_rotation(rng), (1, 2, 3))
    rows, right = np.arange(count), round(share * count)
    pairs = np.c_[rows, np.r_[rows[:right], rng.permutation(rows[right:])]]
    return source, rng.normal(move(source, pose), noise), pairs, pose


@pytest.mark.parametrize("ours", [from_matches, from_features])
def test_the_arguments_are_open3ds_in_its_order(ours):
    signature = getattr(registration, ours.__name__.replace("pointdsc", "ransac")).__doc__.partition("\n")[0]
    positional = [p.name for p in inspect.signature(ours).parameters.values() if p.kind != p.KEYWORD_ONLY]
    assert positional == re.findall(r"(\w+): ", signature)


def test_the_pose_is_right_and_the_scores_are_open3ds(room, described, result):
    assert isinstance(result, registration.RegistrationResult)
    assert gap(room[0], result.transformation, room[2]) < DISTANCE
    theirs = registration.evaluate_registration(*described[:2], DISTANCE, result.transformation)
    assert (result.fitness, result.inlier_rmse) == pytest.approx((theirs.fitness, theirs.inlier_rmse))
    assert sorted(map(tuple, result.correspondence_set)) == sorted(map(tuple, theirs.correspondence_set))


def test_probabilities_single_out_the_true_inliers(room, described, result):
    ends = [np.asarray(own.points)[rows] for own, rows in zip(described[:2], result.matches.T, strict=True)]
    true = np.linalg.norm(move(ends[0], room[2]) - ends[1], axis=1) < DISTANCE
    assert true.mean() < 0.2
    assert result.inlier_probabilities[true].mean() > 0.7
    assert result.inlier_probabilities[~true].mean() < 0.02


def test_matches_that_are_all_wrong_get_low_probabilities(room, rng):
    source, target, pairs, _ = planted(rng, room[0], 3000, 0)
    assert from_matches(source, target, pairs, 0.05).inlier_probabilities.max() < 0.5


@pytest.mark.parametrize(("mutual", "choices"), [(False, 700), (True, 700), (True, 40)])
def test_features_are_matched_as_open3d_matches_them(room, rng, mutual, choices):
    features = registration.Feature(), registration.Feature()
    features[0].data, features[1].data = (rng.normal(100, 1, (33, count)) for count in (900, choices))
    ours = from_features(room[0][:900], room[1][:choices], *features, mutual, DISTANCE).matches
    assert_array_equal(ours, registration.correspondences_from_features(*features, mutual))


def test_any_descriptor_and_any_kind_of_cloud(room, rng):
    source, target, _, pose = planted(rng, room[0], 2000, 1)
    descriptors = rng.normal(size=(2000, 7))
    blurred = o3d.core.Tensor(rng.normal(descriptors, 0.8))
    tensor = o3d.t.geometry.PointCloud(o3d.core.Tensor(source))
    assert (
        gap(source, from_features(tensor, target, descriptors, blurred, False, 0.05).transformation, pose)
        < 0.01
    )


@pytest.mark.parametrize("count", [3, 4, 10, 47, 200])
def test_a_few_exact_matches_give_the_exact_pose(room, rng, count):
    source, target, pairs, pose = planted(rng, room[0], count, 1, noise=0)
    found = from_matches(cloud(source), cloud(target), o3d.utility.Vector2iVector(pairs), 0.05)
    assert_allclose(found.transformation, pose, atol=1e-9)
    assert found.fitness == 1


@pytest.mark.parametrize(("count", "share"), [(20, 0.3), (1000, 0.03), (5000, 0.01), (100_000, 0.01)])
def test_few_inliers_among_any_number_of_matches(room, rng, count, share):
    source, target, pairs, pose = planted(rng, room[0], count, share)
    assert gap(source, from_matches(source, target, rng.permutation(pairs), 0.05).transformation, pose) < 0.03


@pytest.mark.parametrize("seed", range(3))
def test_unit_offset_rotation_and_order_do_not_matter(described, result, seed):
    rng = np.random.default_rng(seed)
    unit, (source, target) = 1000.0 ** (seed - 1), (np.asarray(own.points) for own in described[:2])
    here, there = (make_pose(random_rotation(rng), rng.normal(0, 3e6, 3)) for _ in range(2))
    moved = unit * move(source, here), unit * move(target, there)
    found = from_matches(*moved, rng.permutation(result.matches), unit * DISTANCE).transformation
    assert gap(source, np.linalg.inv(there) @ rescale(found, 1 / unit) @ here, result.transformation) < 0.01


def test_it_repeats_and_the_result_survives_copying(described, result):
    for other in (
        from_features(*described, False, DISTANCE),
        copy.deepcopy(result),
        pickle.loads(pickle.dumps(result)),
    ):
        assert_array_equal(other.transformation, result.transformation)
        assert_array_equal(other.inlier_probabilities, result.inlier_probabilities)
        assert other.fitness == result.fitness


def test_matches_on_rows_that_are_not_finite_or_far_off_are_outliers(room, rng):
    source, target, pairs, pose = planted(rng, room[0], 500, 0.5)
    source[:10], source[10:20] = np.nan, 3e38
    found = from_matches(source, target, pairs, 0.05)
    assert gap(source[20:], found.transformation, pose) < 0.01
    assert found.inlier_probabilities[:20].max() < 0.05


@pytest.mark.parametrize(
    ("checker", "passes"),
    [
        (registration.CorrespondenceCheckerBasedOnEdgeLength(0.9), True),
        (registration.CorrespondenceCheckerBasedOnDistance(0.02), True),
        (registration.CorrespondenceCheckerBasedOnEdgeLength(1 - 1e-9), False),
        (registration.CorrespondenceCheckerBasedOnDistance(1e-5), False),
    ],
)
def test_checkers_admit_and_refuse_as_in_open3d(room, rng, checker, passes):
    source, target, pairs, _ = planted(rng, room[0], 300, 0.5)
    given = cloud(source), cloud(target), o3d.utility.Vector2iVector(pairs), 0.05
    theirs = registration.registration_ransac_based_on_correspondence(*given, checkers=[checker])
    ours = from_matches(*given, checkers=[checker])
    assert (theirs.fitness > 0.9) == (ours.fitness > 0.9) == passes
    assert np.array_equal(ours.transformation, np.eye(4)) != passes
    assert ours.inlier_probabilities.any() == passes


def test_a_checker_on_normals_picks_the_pose_that_it_allows(room, rng):
    source, (turn, other_turn) = rng.choice(room[0], 300), (random_rotation(rng) for _ in range(2))
    clouds = cloud(source), cloud(np.r_[source[:200] @ turn.T, source[200:] @ other_turn.T])
    clouds[0].normals = cloud(np.tile([0.0, 0, 1], (300, 1))).points
    clouds[1].normals = cloud(np.tile(other_turn[:, 2], (300, 1))).points
    pairs, checker = np.c_[:300, :300], registration.CorrespondenceCheckerBasedOnNormal(0.1)
    assert_allclose(from_matches(*clouds, pairs, 0.05).transformation[:3, :3], turn, atol=1e-2)
    checked = from_matches(*clouds, pairs, 0.05, checkers=[checker])
    assert_allclose(checked.transformation[:3, :3], other_turn, atol=1e-2)


@pytest.mark.parametrize(
    ("pairs", "ransac_n"), [(np.empty((0, 2), int), 3), (np.c_[:2, :2], 3), (np.c_[:5, :5], 6)]
)
def test_too_few_matches_give_open3ds_empty_result(room, pairs, ransac_n):
    found = from_matches(room[0], room[0], pairs, 0.05, ransac_n=ransac_n)
    assert (found.fitness, len(found.correspondence_set)) == (0, 0)
    assert_array_equal(found.transformation, np.eye(4))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"corres": [[0, 0], [1, 10**7]]}, "match 1 is out of range: target row 10000000"),
        ({"corres": [[-1, 0]]}, "match 0 is out of range: source"),
        ({"corres": np.zeros((2, 9), int)}, r"shape \(2, 9\)"),
        ({"corres": [[0.5, 1]]}, "whole numbers"),
        ({"source": o3d.geometry.PointCloud()}, "the source: it is empty"),
        ({"max_correspondence_distance": 0}, "max_correspondence_distance"),
        ({"estimation_method": registration.TransformationEstimationPointToPoint(True)}, "with_scaling"),
        ({"estimation_method": registration.TransformationEstimationPointToPlane()}, "PointToPlane"),
        ({"ransac_n": 2}, "ransac_n"),
        ({"checkers": [0.9]}, "checkers"),
        ({"checkers": [registration.CorrespondenceCheckerBasedOnNormal(0.5)]}, "no normals"),
        ({"criteria": 1000}, "criteria"),
        ({"estimator": "ransac"}, "must be a PointDSC model"),
    ],
)
def test_bad_arguments_are_named(room, change, cause):
    good = {"source": room[0], "target": room[1], "corres": np.c_[:9, :9], "max_correspondence_distance": 0.1}
    with pytest.raises(InputError, match=cause):
        from_matches(**good | change)


@pytest.mark.parametrize(
    ("feature", "cause"),
    [
        (np.r_[np.ones((49, 4)), np.full((1, 4), np.nan)], "source_feature is NaN.*the first is 49"),
        (np.ones((49, 4)), "the cloud's 50 points"),
        (np.ones((50, 5)), "5 dimensions, and target_feature 4"),
        (registration.Feature(), "the cloud's 50 points"),
        ("fpfh", "array of numbers"),
    ],
)
def test_bad_features_are_named(room, feature, cause):
    with pytest.raises(InputError, match=cause):
        from_features(room[0][:50], room[1][:50], feature, np.ones((50, 4)), False, 0.1)


def test_recall_on_real_fpfh_matches(scans):
    right = []
    for pair in scoring.sample_pairs(datasets.find_sets(scans / "3dmatch")["3DMatch"], 25):
        clouds = [
            peers.with_normals(np.asarray(o3d.io.read_point_cloud(path).points), 0.05) for path in pair[:2]
        ]
        pose = from_features(*clouds, *(peers.fpfh(own, 0.05) for own in clouds), False, 0.1).transformation
        right.append(
            rotation_error(pose, pair.truth) < 15 and np.linalg.norm((pose - pair.truth)[:3, 3]) < 0.3
        )
    assert np.mean(right) >= 0.7  # two standard errors under the target
