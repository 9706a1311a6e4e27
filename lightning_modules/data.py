"""Generated scans or a user's, and matches on them, as Lightning data modules."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, count, islice
from typing import Any, cast

import lightning
import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from o3d_lepard.lightning_modules import match_sets
from o3d_lepard.lightning_modules.examples import Batch, collate, make_example
from o3d_lepard.lightning_modules.lepard_module import LepardModule
from o3d_lepard.lightning_modules.match_sets import MatchBatch, MatchSet
from o3d_lepard.lightning_modules.own_scans import OwnScans
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.recipe_module import RecipeModule
from o3d_lepard.lightning_modules.repeats import Repeats
from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.pairs import PairSource, ScanPair, endless_pairs
from o3d_lepard.lightning_modules.shapes.renders import endless_moved_pairs

_TRAINING, _VALIDATION, _SHARES = range(3)  # the first word of a seed, so that no two uses share one
_PAIRS_PER_SCENE = 4
_FEWEST_COARSE_POINTS = 8


@dataclass
class Stream(IterableDataset):
    """Batches, endless by default. Streams that differ in `seed`, `rank` or worker share no scene."""

    # From this process's random numbers, and from ones that are the same in all processes.
    generate: Callable[[np.random.Generator, np.random.Generator], Iterator[Any]]
    seed: list[int]
    rank: int
    batches: int | None = None

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        seed = [*self.seed, worker.id if worker else 0]
        own, common = np.random.default_rng([*seed, self.rank]), np.random.default_rng([_SHARES, *seed])
        return islice(self.generate(own, common), self.batches)


class _StreamedData(lightning.LightningDataModule):
    """The LightningModule's history decides which scenes are generated."""

    def __init__(
        self, recipe: Recipe, batch_size: int = 1, workers: int = 0, own: OwnScans | None = None
    ) -> None:
        """With the user's `own` scans, few are generated, and validation is on those that are kept apart."""
        super().__init__()
        self.own = own
        self.recipe, self.batch_size, self.workers = recipe, batch_size, workers

    def train_dataloader(self) -> Iterable[Any]:
        # Lightning asks after it has restored a checkpoint, so a resumed run starts on new scenes.
        pairs_seen = sum(training.pairs for training in self._module.card.lineage)
        seed = [_TRAINING, self.recipe.seed, pairs_seen]
        stream = Stream(self._generator(training=True), seed, self._module.global_rank)
        device, times = self._module.device, self.recipe.repeats
        loader = DataLoader(stream, None, num_workers=self.workers, pin_memory=device.type == "cuda")
        return loader if times == 1 else Repeats(loader, times, device, seed)

    def val_dataloader(self) -> DataLoader:
        own = -(-self.recipe.validation_pairs // self._module.trainer.world_size)
        stream = Stream(self._generator(training=False), [_VALIDATION, 0, 0], self._module.global_rank, own)
        return DataLoader(stream, batch_size=None)

    def _generator(self, training: bool) -> Callable[..., Iterator[Any]]:
        raise NotImplementedError

    def _pairs(self, training: bool) -> PairSource:
        generated = partial(generated_pairs, self.recipe)
        if self.own is None:
            return generated
        mixed = partial(_mixed, self.own.training, generated, self.recipe.generated_share)
        return mixed if training else self.own.held_out

    @property
    def _module(self) -> RecipeModule:
        assert self.trainer is not None
        return cast(RecipeModule, self.trainer.lightning_module)


class LepardData(_StreamedData):
    """For a `LepardModule` or a `DeformableModule`."""

    def _generator(self, training: bool) -> Callable[..., Iterator[Batch]]:
        budgets = self._module.card.architecture.budgets
        return partial(
            _scan_batches, self.recipe, self._pairs(training), budgets, self.batch_size if training else 1
        )


class PointDSCData(_StreamedData):
    """For a `PointDSCModule`. Lepard's matches come from the shipped model."""

    def _generator(self, training: bool) -> Callable[..., Iterator[MatchBatch]]:
        return partial(
            _match_batches, self.recipe, self._pairs(training), self.batch_size if training else 1, training
        )


def generated_pairs(recipe: Recipe, rng: np.random.Generator) -> Iterator[ScanPair]:
    if recipe.method == "deformable":
        return endless_moved_pairs(rng, recipe.scenes)
    return endless_pairs(rng, recipe.scenes, _PAIRS_PER_SCENE)


def _mixed(own: PairSource, other: PairSource, share: float, rng: np.random.Generator) -> Iterator[ScanPair]:
    streams = own(rng), other(rng)
    return (next(streams[int(rng.random() < share)]) for _ in count())


def _scan_batches(
    recipe: Recipe,
    source: PairSource,
    budgets: tuple[int, ...],
    batch_size: int,
    rng: np.random.Generator,
    common: np.random.Generator,
) -> Iterator[Batch]:
    pairs = _shuffled(rng, source(rng), recipe.shuffle_pairs)
    for _ in count():
        # All ranks draw the same shares, so that none waits for another's larger batch.
        share = 1.0 if common.random() < recipe.full_budget_share else common.uniform(0.3, 0.8)
        examples = (make_example(rng, pair, budgets, share) for pair in pairs)
        usable = (
            e for e in examples if min(len(e.source.coarse), len(e.target.coarse)) >= _FEWEST_COARSE_POINTS
        )
        yield collate(list(islice(usable, batch_size)))


def _match_batches(
    recipe: Recipe,
    source: PairSource,
    batch_size: int,
    training: bool,
    rng: np.random.Generator,
    common: np.random.Generator,
) -> Iterator[MatchBatch]:
    sets: Iterable[MatchSet] = generated_matches(Dice(rng), recipe, source(rng))
    if training:
        repeats = (own for own in sets for _ in range(recipe.variations))
        sets = (match_sets.varied(Dice(rng), own) for own in _shuffled(rng, repeats, recipe.shuffle_pairs))
    return (match_sets.collate_matches(rng, own) for own in batched(sets, batch_size))


def generated_matches(dice: Dice, recipe: Recipe, pairs: Iterable[ScanPair]) -> Iterator[MatchSet]:
    """Sets with too few inliers to be solved are left out."""
    lepard = LepardModule.from_model(Recipe.load("lepard"))
    budgets = lepard.card.architecture.budgets
    makers: dict[str, Callable[..., MatchSet]] = {
        "fpfh": match_sets.fpfh_matches,
        "scattered": match_sets.scattered_matches,
        "lepard": partial(match_sets.lepard_matches, network=lepard.network.eval(), budgets=budgets),
    }
    for pair in pairs:
        own = makers[dice.pick(list(recipe.matchers), list(recipe.matchers.values()))](dice, pair)
        if own.inliers().sum() >= max(5, match_sets.LEAST_INLIER_SHARE / 3 * len(own.matches.source)):
            yield own


def _shuffled[T](rng: np.random.Generator, items: Iterable[T], held: int) -> Iterator[T]:
    pool = []
    for item in items:
        pool.append(item)
        if len(pool) > held:
            yield pool.pop(rng.integers(len(pool)))
