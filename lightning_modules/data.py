"""Generated scans as a Lightning data module."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import cast

import lightning
import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from o3d_lepard.lightning_modules.examples import Batch, collate, make_example
from o3d_lepard.lightning_modules.module import LepardModule
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.scenes.pairs import endless_pairs

_TRAINING, _VALIDATION, _SHARES = range(3)  # the first word of a seed, so that no two uses share one
_PAIRS_PER_SCENE = 4
_FEWEST_COARSE_POINTS = 8


@dataclass
class PairStream(IterableDataset[Batch]):
    """Batches, endless by default. Streams that differ in `seed`, `rank` or worker share no scene."""

    recipe: Recipe
    budgets: Sequence[int]
    batch_size: int
    seed: Sequence[int]
    rank: int
    batches: int | None = None

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        seed = [*self.seed, worker.id if worker else 0]
        rng = np.random.default_rng([*seed, self.rank])
        pairs = _shuffled(
            rng, endless_pairs(rng, self.recipe.scenes, _PAIRS_PER_SCENE), self.recipe.shuffle_pairs
        )
        # All ranks draw the same shares, so that none waits for another's larger batch.
        shares = np.random.default_rng([_SHARES, *seed])
        for _ in islice(count(), self.batches):
            share = 1.0 if shares.random() < self.recipe.full_budget_share else shares.uniform(0.3, 0.8)
            examples = (make_example(rng, pair, self.budgets, share) for pair in pairs)
            usable = (
                e
                for e in examples
                if min(len(e.source.coarse), len(e.target.coarse)) >= _FEWEST_COARSE_POINTS
            )
            yield collate(list(islice(usable, self.batch_size)))


def _shuffled[T](rng: np.random.Generator, items: Iterable[T], held: int) -> Iterator[T]:
    pool = []
    for item in items:
        pool.append(item)
        if len(pool) > held:
            yield pool.pop(rng.integers(len(pool)))


class GeneratedScans(lightning.LightningDataModule):
    """For a `LepardModule`, whose budgets and history decide what is generated."""

    def __init__(self, recipe: Recipe, batch_size: int = 1, workers: int = 0) -> None:
        super().__init__()
        self.recipe, self.batch_size, self.workers = recipe, batch_size, workers

    def train_dataloader(self) -> DataLoader[Batch]:
        # Lightning asks after it has restored a checkpoint, so a resumed run starts on new scenes.
        pairs_seen = sum(training.pairs for training in self._module.card.lineage)
        stream = self._stream(self.batch_size, [_TRAINING, self.recipe.seed, pairs_seen])
        return DataLoader(stream, batch_size=None, num_workers=self.workers)

    def val_dataloader(self) -> DataLoader[Batch]:
        own = -(-self.recipe.validation_pairs // self._module.trainer.world_size)
        return DataLoader(replace(self._stream(1, [_VALIDATION, 0, 0]), batches=own), batch_size=None)

    def _stream(self, batch_size: int, seed: list[int]) -> PairStream:
        module = self._module
        return PairStream(self.recipe, module.card.architecture.budgets, batch_size, seed, module.global_rank)

    @property
    def _module(self) -> LepardModule:
        assert self.trainer is not None
        return cast(LepardModule, self.trainer.lightning_module)
