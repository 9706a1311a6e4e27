"""Matching and registration metrics. Each is a mean over pairs, and `update` takes one pair."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from o3d_lepard.evaluation import measures
from o3d_lepard.poses import move, rms_gap, rotation_error, shift_error


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().double().cpu().numpy()


def inlier_ratio(source: Tensor, target: Tensor, truth: Tensor, distance: float) -> float:
    """The share of matches (K x 3 each) that the true pose brings within `distance`; 0 under three."""
    return measures.inlier_ratio(move(_array(source), _array(truth)), _array(target), distance)


class _MeanOverPairs(Metric):
    full_state_update = False
    total: Tensor
    pairs: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.add_state("total", torch.zeros(shape), dist_reduce_fx="sum")
        self.add_state("pairs", torch.zeros(()), dist_reduce_fx="sum")

    def _add(self, value: float | list[float]) -> None:
        # Not in place: a state that was reset in inference mode cannot be changed outside it.
        self.total, self.pairs = self.total + self.total.new_tensor(value), self.pairs + 1

    def compute(self) -> Tensor:
        return self.total / self.pairs


class InlierRatio(_MeanOverPairs):
    higher_is_better = True

    def __init__(self, distance: float) -> None:
        super().__init__()
        self.distance = distance

    def update(self, source: Tensor, target: Tensor, truth: Tensor) -> None:
        self._add(inlier_ratio(source, target, truth, self.distance))


class FeatureMatchRecall(InlierRatio):
    """The share of pairs whose inlier ratio is above `least_ratio`."""

    def __init__(self, distance: float, least_ratio: float = 0.05) -> None:
        super().__init__(distance)
        self.least_ratio = least_ratio

    def update(self, source: Tensor, target: Tensor, truth: Tensor) -> None:
        self._add(inlier_ratio(source, target, truth, self.distance) > self.least_ratio)


class RegistrationRecall(_MeanOverPairs):
    """The share of poses that put the overlapping source points within `distance` (RMS) of their places."""

    higher_is_better = True

    def __init__(self, distance: float) -> None:
        super().__init__()
        self.distance = distance

    def update(self, pose: Tensor, truth: Tensor, overlapping: Tensor) -> None:
        self._add(bool(rms_gap(_array(overlapping), _array(pose), _array(truth)) < self.distance))


class PoseError(_MeanOverPairs):
    """The mean rotation error in degrees, and the mean error of the shift at the source's origin."""

    higher_is_better = False

    def __init__(self) -> None:
        super().__init__((2,))

    def update(self, pose: Tensor, truth: Tensor) -> None:
        found, true = _array(pose), _array(truth)
        self._add([rotation_error(found, true), shift_error(found, true, np.zeros(3))])


class InlierScores(_MeanOverPairs):
    """Precision, recall and F1 of the matches that are kept; each is 0 where it is undefined."""

    higher_is_better = True

    def __init__(self) -> None:
        super().__init__((3,))

    def update(self, kept: Tensor, true: Tensor) -> None:
        self._add(measures.inlier_scores(kept.cpu().numpy(), true.cpu().numpy()))


class NonRigidMatchRecall(_MeanOverPairs):
    """NFMR: the share of `points` that the matches' motions carry within `distance` of their `places`."""

    higher_is_better = True

    def __init__(self, distance: float = 0.04) -> None:
        super().__init__()
        self.distance = distance

    def update(self, source: Tensor, target: Tensor, points: Tensor, places: Tensor) -> None:
        ends = _array(source), _array(target)
        self._add(measures.flow_recall(ends, _array(points), _array(places), self.distance))


class FlowScores(_MeanOverPairs):
    """The end-point error, and the strict and the relaxed accuracy. `metre` is in the points' unit."""

    def __init__(self, metre: float = 1.0) -> None:
        super().__init__((3,))
        self.metre = metre

    def update(self, points: Tensor, warped: Tensor, places: Tensor) -> None:
        self._add(measures.flow_scores(_array(warped), _array(places), _array(places - points), self.metre))
