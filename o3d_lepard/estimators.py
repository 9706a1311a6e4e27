"""Estimators: from matches, most of them wrong, to a few likely poses."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from o3d_lepard import registry
from o3d_lepard.errors import ModelError, PluginError
from o3d_lepard.match_graph import build_match_graph
from o3d_lepard.matches import PointMatches
from o3d_lepard.model_file import LepardArchitecture, PublishedLepardArchitecture
from o3d_lepard.poses import rescale, uncentred
from o3d_lepard.runtime import Device, Runtime, load_runtime
from o3d_lepard.voxels import cell_keys

_SPECTRAL_MATCHES = 4096
_SPECTRAL_SEEDS = 200
_SPECTRAL_TOLERANCE = 1 / 1.5  # in inlier distances, as the graph has it
_DENSE_MATCHES = 8192
_DENSE_CELL = 0.4  # in inlier distances

# From matches and the distance within which one is right, to a pose or a stack of poses.
type Estimator = Callable[[PointMatches, float], ArrayLike]
type EstimatorLike = str | os.PathLike[str] | Estimator


class Estimate(NamedTuple):
    poses: np.ndarray  # the best first
    probabilities: np.ndarray  # by match, as the network sees it; 0 for those that it passed over


@dataclass(frozen=True)
class PointDSC:
    runtime: Runtime

    def __call__(self, matches: PointMatches, distance: float) -> np.ndarray:
        return self.estimate(matches, distance).poses

    def estimate(self, matches: PointMatches, distance: float) -> Estimate:
        source, target, confidence = matches
        centres = np.median(source, axis=0), np.median(target, axis=0)
        centred = PointMatches(source - centres[0], target - centres[1], confidence)
        rows = np.sort(centred.best_rows(self._most_matches(centred, distance)))
        graph = build_match_graph(centred.rows(rows), distance, self.runtime.threads)
        found = self.runtime.run("estimate", {name: array[None] for name, array in graph._asdict().items()})
        poses = rescale(found["poses"][0].astype(np.float64), distance)
        probabilities = np.zeros(len(source))
        probabilities[rows] = found["probabilities"][0, : len(rows)]
        return Estimate(uncentred(poses, *centres), probabilities)

    def poses_by_halves(self, matches: PointMatches, distance: float) -> np.ndarray:
        """From each half of each cloud. A small overlap lies mostly in one, and stands out more there."""
        halves = []
        for ends in matches[:2]:
            spread = ends - np.median(ends, axis=0)
            directions = spread / np.linalg.norm(spread, axis=1, keepdims=True).clip(min=distance)
            longest = np.linalg.eigh(directions.T @ directions)[1][:, -1]  # strays count no more than others
            halves += np.array_split(np.argsort(spread @ longest, kind="stable"), 2)
        return np.concatenate([self(matches.rows(rows), distance) for rows in halves])

    def _most_matches(self, matches: PointMatches, distance: float) -> int:
        """Neighbours much nearer than the inlier distance say nothing, so many matches need a large area."""
        most = self.runtime.model.card.architecture.most_matches
        if len(matches.source) <= _DENSE_MATCHES:
            return most
        cells = len(np.unique(cell_keys(matches.source, _DENSE_CELL * distance)))
        return min(most, max(_DENSE_MATCHES, cells))


@dataclass(frozen=True)
class Spectral:
    """Second-order spectral matching around many seeds. It learns nothing, and comes with each Lepard."""

    runtime: Runtime

    def __call__(self, matches: PointMatches, distance: float) -> np.ndarray:
        source, target, confidence = matches.best(_SPECTRAL_MATCHES)
        unit, count = _SPECTRAL_TOLERANCE * distance, min(_SPECTRAL_SEEDS, len(source) // 5 + 2)
        arrays = {"source": source / unit, "target": target / unit, "weights": confidence}
        inputs = {name: array[None].astype(np.float32) for name, array in arrays.items()}
        seeds = np.linspace(0, 0.6 * len(source), count).astype(np.int64)
        return rescale(
            self.runtime.run("estimate", inputs | {"seeds": seeds})["poses"][0].astype(float), unit
        )


def load_estimator(estimator: EstimatorLike, device: Device, threads: int | None) -> Estimator:
    found = registry.resolve("estimator", estimator)
    if callable(found):
        return found
    runtime = load_runtime(found, device, threads)
    if runtime.model.card.architecture.method == "deformable":
        raise ModelError(f"{found} is a deformable model, which gives no rigid pose")
    is_lepard = isinstance(runtime.model.card.architecture, LepardArchitecture | PublishedLepardArchitecture)
    return Spectral(runtime) if is_lepard else PointDSC(runtime)


def propose(estimator: Estimator, matches: PointMatches, distance: float) -> np.ndarray:
    """P x 4 x 4, checked. Poses that are not finite count as none."""
    answer = estimator(PointMatches(*map(np.array, matches)), distance)
    answer = [] if answer is None else getattr(answer, "transformation", answer)
    try:
        poses = np.asarray(answer, np.float64)
        if poses.size and poses.shape[-2:] != (4, 4):
            raise ValueError(f"their shape is {poses.shape}")
    except (TypeError, ValueError) as error:
        raise PluginError(f"the estimator must return 4 x 4 poses: {error}") from error
    poses = poses.reshape(-1, 4, 4)
    poses = poses[np.isfinite(poses).all((1, 2))]
    turns = poses[:, :3, :3]
    if not np.allclose(turns @ turns.mT, np.eye(3), atol=1e-2) or (np.linalg.det(turns) < 0).any():
        raise PluginError("the estimator returned a pose that scales or mirrors")
    if not np.allclose(poses[:, 3], [0, 0, 0, 1]):
        raise PluginError("the estimator returned a pose whose last row is not 0 0 0 1; is it transposed?")
    return poses
