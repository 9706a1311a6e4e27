import json

import numpy as np
import open3d as o3d
import pytest
from helpers import cloud, gap
from scipy.spatial.transform import Rotation

from o3d_lepard import InputError
from o3d_lepard.evaluation import datasets, measures, scoring
from o3d_lepard.poses import make_pose


def test_the_benchmarks_rmse_approximates_the_real_one(room):
    source, _, truth = room
    information = o3d.pipelines.registration.get_information_matrix_from_point_clouds(
        cloud(source), cloud(source), 1e-3, np.eye(4)
    )
    # Open3D has the rotation first, and in radians; the benchmark has it last, as half angles.
    order, scale = [3, 4, 5, 0, 1, 2], np.repeat([1, 2], 3)
    information = information[np.ix_(order, order)] * np.outer(scale, scale)
    pose = truth @ make_pose(Rotation.from_rotvec([0.02, -0.03, 0.04]).as_matrix(), (0.05, 0.1, 0))
    assert measures.benchmark_rmse(pose, truth, information) == pytest.approx(
        gap(source, pose, truth), rel=0.03
    )


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([], "no pairs"),
        ([{"source": "a"}], "entry 1.*source, target and transform"),
        ([{"source": "a", "target": "a", "transform": [1, 2]}], "4 x 4"),
        ([{"source": "a", "target": "a", "transform": np.diag([2, 2, 2, 1]).tolist()}], "must not scale"),
        ([{"source": "a", "target": "a", "transform": np.eye(4).tolist()}], "a.ply, which is missing"),
    ],
)
def test_bad_listings_are_named(tmp_path, entries, cause):
    (tmp_path / "pairs.json").write_text(json.dumps(entries))
    with pytest.raises(InputError, match=cause):
        datasets.find_sets(tmp_path)


def test_the_3dmatch_layout_leaves_out_consecutive_fragments(scans):
    sizes = {name: len(pairs) for name, pairs in datasets.find_sets(scans / "3dmatch").items()}
    assert sizes == {"3DMatch": 731, "3DLoMatch": 954}  # of 895 and 985


@pytest.mark.parametrize(
    ("folder", "name", "max_shift", "least_recall"),
    [
        # The floors for the two samples of 30 pairs lie two standard errors under the recall on all.
        ("3dmatch", "3DMatch", None, 0.83),
        ("3dmatch", "3DLoMatch", None, 0.65),
        ("kitti", "kitti", 0.6, 0.95),
        ("dragon", "dragon", 0.005, 0.95),
    ],
)
def test_recall_on_real_scans(scans, folder, name, max_shift, least_recall):
    pairs = scoring.sample_pairs(datasets.find_sets(scans / folder)[name], 30)
    methods = scoring.standard_methods(peer=False)
    (outcomes,) = scoring.run_methods(pairs, methods, scoring.Protocol(max_shift=max_shift)).values()
    summary = scoring.summarise(outcomes)
    assert summary.recall >= least_recall
    assert summary.trusted_right >= 9 * summary.trusted_wrong
    if name == "dragon":
        assert summary.median_degrees < 0.5
        # Open3D's ICP on the full scans, started at the listed poses, also ends 0.55 mm from them.
        assert summary.median_shift < 0.0007
