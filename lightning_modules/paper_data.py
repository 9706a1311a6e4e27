"""The papers' data sets as a Lightning data module, with the papers' augmentation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from o3d_lepard.errors import InputError
from o3d_lepard.evaluation.datasets import require_sets
from o3d_lepard.evaluation.known_pairs import KnownPair, LoadedPair, load_pair, unit_rows
from o3d_lepard.evaluation.measures import blended
from o3d_lepard.lightning_modules import fpfh
from o3d_lepard.lightning_modules.published_losses import Truth, true_matches
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.model_file import make_architecture
from o3d_lepard.nearest_descriptors import nearest_descriptors
from o3d_lepard.poses import make_pose, move
from o3d_lepard.radius_pyramid import MATCHED_LEVEL, RadiusPyramid, build_radius_pyramid, input_level
from o3d_lepard.voxels import thin


class PyramidBatch(NamedTuple):
    pyramid: RadiusPyramid[Tensor]
    truths: list[Truth]
    poses: Tensor


class Correspondences(NamedTuple):
    source: Tensor
    target: Tensor
    labels: Tensor
    pose: Tensor


class PaperData(lightning.LightningDataModule):
    """For a published recipe, from a folder with the sets `train` and `val`."""

    def __init__(self, recipe: Recipe, folder: Path, batch_size: int = 1, workers: int = 0) -> None:
        super().__init__()
        self.recipe, self.batch_size, self.workers = recipe, batch_size, workers
        self.sets = require_sets(Path(folder), recipe.descriptor or None)
        if missing := [name for name in ("train", "val") if name not in self.sets]:
            raise InputError(f"{folder} has no set called {missing[0]}; it has {', '.join(self.sets)}")

    def train_dataloader(self) -> DataLoader:
        return self._loader("train", self.batch_size)

    def val_dataloader(self) -> DataLoader:
        return self._loader("val", 1)

    def _loader(self, name: str, batch_size: int) -> DataLoader:
        recipe, settings = self.recipe, make_architecture(self.recipe.method, self.recipe.architecture)
        is_lepard, training = recipe.method == "published-lepard", name == "train"
        prepare = partial(_lepard_pair if is_lepard else _pointdsc_set, recipe, settings, training)
        collate = (
            partial(collate_pyramids, settings=settings, radius=recipe.match_radius) if is_lepard else None
        )
        pairs = _Pairs(self.sets[name], prepare, training)
        return DataLoader(pairs, batch_size, shuffle=training, num_workers=self.workers, collate_fn=collate)


@dataclass
class _Pairs(Dataset):
    pairs: list[KnownPair]
    prepare: Callable[[np.random.Generator, LoadedPair], Any]
    training: bool

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Any:
        seed = [index, int(torch.randint(1 << 62, ())) if self.training else 0]
        return self.prepare(np.random.default_rng(seed), load_pair(self.pairs[index]))


def collate_pyramids(pairs: Sequence[LoadedPair], settings: Any, radius: float) -> PyramidBatch:
    clouds = [cloud for pair in pairs for cloud in pair[:2]]
    pyramid = build_radius_pyramid(clouds, settings.cell, settings.neighbour_limits)
    matched, truths = [pyramid.points[MATCHED_LEVEL][rows] for rows in pyramid.matched_rows], []
    for pair, source, target in zip(pairs, matched[::2], matched[1::2], strict=True):
        places = move(
            source if pair.flow is None else source + blended(pair.flow, pair.source, source), pair.truth
        )
        truths.append(
            Truth(torch.from_numpy(places).float(), torch.from_numpy(true_matches(places, target, radius)))
        )
    points, neighbours, pools, rows = (
        [*map(torch.from_numpy, own)] for own in (*pyramid[:3], pyramid.matched_rows)
    )
    poses = torch.from_numpy(np.stack([pair.truth for pair in pairs])).float()
    return PyramidBatch(
        RadiusPyramid(points, neighbours, pools, torch.from_numpy(pyramid.parents), rows), truths, poses
    )


def _lepard_pair(
    recipe: Recipe, settings: Any, training: bool, rng: np.random.Generator, pair: LoadedPair
) -> LoadedPair:
    own, other = (input_level(points, settings.cell, rng) for points in pair[:2])
    source, target, truth = pair.source[own], pair.target[other], pair.truth
    bent = source if pair.flow is None else source + pair.flow[own]
    if training:
        turn = _random_turn(rng, "zyx")
        if rng.random() < 0.5:
            source, bent, truth = move(source, turn), move(bent, turn), truth @ turn.T
        else:
            target, truth = move(target, turn), turn @ truth
        source, target = (
            points + recipe.jitter * (rng.random(points.shape) - 0.5) for points in (source, target)
        )
    return LoadedPair(source, target, truth, None if pair.flow is None else bent - source)


def _pointdsc_set(
    recipe: Recipe, settings: Any, training: bool, rng: np.random.Generator, pair: LoadedPair
) -> Correspondences:
    clouds, features, truth = [pair.source, pair.target], list(pair.features or ()), pair.truth
    if not features:
        voxel = settings.inlier_distance / 2
        clouds = [thin(points, voxel) for points in clouds]
        features = [unit_rows(fpfh.describe(points, voxel, np.array([0.0, 0, 1]))) for points in clouds]
    if training and rng.random() < 0.5:
        clouds, features, truth = clouds[::-1], features[::-1], np.linalg.inv(truth)
    own, other = (
        rng.choice(len(points), recipe.points, replace=len(points) < recipe.points) for points in clouds
    )
    source, target = clouds[0][own], clouds[1][other]
    if training:
        motion = make_pose(shift=rng.uniform(0, 0.5, 3)) @ _random_turn(rng, "XYZ")
        source, target = (points + recipe.jitter * rng.random(points.shape) for points in (source, target))
        target, truth = move(target, motion), motion @ truth
    target = target[nearest_descriptors(features[0][own], features[1][other])]
    labels = np.linalg.norm(move(source, truth) - target, axis=1) < settings.inlier_distance
    return Correspondences(*(torch.from_numpy(array).float() for array in (source, target, labels, truth)))


def _random_turn(rng: np.random.Generator, axes: str) -> np.ndarray:
    return make_pose(Rotation.from_euler(axes, rng.uniform(0, 2 * np.pi, 3)).as_matrix())
