"""Generated scans as a Lightning data module."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import cast

import lightning
import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from o3d_lepard.lightning_modules.examples import Example, collate, make_example
from o3d_lepard.lightning_modules.module import LepardModule
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.scenes.pairs import endless_pairs
from o3d_lepard.model_file import ModelCard

_TRAINING, _VALIDATION = range(2)  # no seed gives both the same scenes
_FEWEST_COARSE_POINTS = 8


def _examples(
    rng: np.random.Generator, recipe: Recipe, budgets: Sequence[int], per_scene: int
) -> Iterator[Example]:
    for pair in endless_pairs(rng, recipe.scenes, per_scene):
        share = 1.0 if rng.random() < recipe.full_budget_share else rng.uniform(0.3, 0.8)
        example = make_example(rng, pair, budgets, share)
        if min(len(example.source.coarse), len(example.target.coarse)) >= _FEWEST_COARSE_POINTS:
            yield example


class PairStream(IterableDataset[Example]):
    """Endless shuffled examples. Streams that differ in `rank`, `pairs_seen` or worker share no scene."""

    def __init__(self, recipe: Recipe, budgets: Sequence[int], rank: int, pairs_seen: int) -> None:
        self.recipe, self.budgets = recipe, budgets
        self.seed = _TRAINING, recipe.seed, rank, pairs_seen

    def __iter__(self) -> Iterator[Example]:
        worker = get_worker_info()
        rng = np.random.default_rng([*self.seed, worker.id if worker else 0])
        pool = []
        for example in _examples(rng, self.recipe, self.budgets, per_scene=4):
            pool.append(example)
            if len(pool) > self.recipe.shuffle_pairs:
                yield pool.pop(rng.integers(len(pool)))


class GeneratedScans(lightning.LightningDataModule):
    """For a `LepardModule`, whose budgets and history decide what is generated."""

    def __init__(self, recipe: Recipe, batch_size: int = 1, workers: int = 0) -> None:
        super().__init__()
        self.recipe, self.batch_size, self.workers = recipe, batch_size, workers

    def train_dataloader(self) -> DataLoader[Example]:
        # Lightning asks after it has restored a checkpoint, so a resumed run starts on new scenes.
        card, rank = self._card_and_rank()
        stream = PairStream(self.recipe, card.architecture.budgets, rank, sum(t.pairs for t in card.lineage))
        return DataLoader(stream, self.batch_size, num_workers=self.workers, collate_fn=collate)

    def val_dataloader(self) -> DataLoader[Example]:
        return DataLoader(_Listed(self._validation_examples), collate_fn=collate)

    @cached_property
    def _validation_examples(self) -> list[Example]:
        assert self.trainer is not None
        card, rank = self._card_and_rank()
        examples = _examples(np.random.default_rng([_VALIDATION, rank]), self.recipe, card.architecture.budgets, 2)
        return list(islice(examples, -(-self.recipe.validation_pairs // self.trainer.world_size)))

    def _card_and_rank(self) -> tuple[ModelCard, int]:
        assert self.trainer is not None
        return cast(LepardModule, self.trainer.lightning_module).card, self.trainer.global_rank


class _Listed(IterableDataset[Example]):
    """Each process makes its own share; as a plain list, Lightning would split that share again."""

    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)
