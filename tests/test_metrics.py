import pytest
import torch
from scipy.spatial.transform import Rotation

from o3d_lepard.lightning_modules import metrics
from o3d_lepard.poses import make_pose

TRUTH = torch.tensor(make_pose(Rotation.from_euler("z", 90, degrees=True).as_matrix(), (1, 0, 0)))


def test_inlier_ratio_and_feature_match_recall():
    source = torch.tensor([[1.0, 0, 0]]).repeat(40, 1)
    ratio, recall = metrics.InlierRatio(0.1), metrics.FeatureMatchRecall(0.1)
    for inliers in (30, 2, 4):  # 2 of 40 is not above 5%
        target = torch.tensor([[1, 1, 0.09]] * inliers + [[1, 1, 0.11]] * (40 - inliers))
        ratio.update(source, target, TRUTH)
        recall.update(source, target, TRUTH)
    assert ratio.compute() == pytest.approx(36 / 120)
    assert recall.compute() == pytest.approx(2 / 3)


def test_registration_recall_and_pose_error():
    points = torch.tensor([[1.0, 0, 0], [0, 1, 0]])
    recall, error = metrics.RegistrationRecall(0.2), metrics.PoseError()
    for degrees, lift in [(10, 0), (12, 0), (0, 0.3)]:  # on the unit circle, 0.2 is 11.5 degrees
        pose = TRUTH @ torch.tensor(
            make_pose(Rotation.from_euler("z", degrees, degrees=True).as_matrix(), (0, 0, lift))
        )
        recall.update(pose, TRUTH, points)
        error.update(pose, TRUTH)
    assert recall.compute() == pytest.approx(1 / 3)
    assert error.compute().tolist() == pytest.approx([22 / 3, 0.1])
