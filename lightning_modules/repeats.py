"""Uses each batch several times, for a GPU learns faster than its machine's cores generate scans."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from lightning.fabric.utilities.apply_func import move_data_to_device

from o3d_lepard.lightning_modules.examples import Batch

_HELD_PAIRS = 6000  # about 10 GB


@dataclass
class Repeats:
    """After each new batch come `times - 1` recent ones, half of them mirrored. They wait on `device`."""

    batches: Iterable[Batch]
    times: int
    device: torch.device
    seed: list[int]

    def __iter__(self) -> Iterator[Batch]:
        rng, recent = np.random.default_rng(self.seed), deque[Batch]()
        for new in self.batches:
            recent.append(move_data_to_device(new, self.device))
            if len(recent) * len(new.source.voxels) > _HELD_PAIRS:
                recent.popleft()
            yield recent[-1]
            for _ in range(self.times - 1):
                batch = recent[rng.integers(len(recent))]
                yield batch.mirrored() if rng.random() < 0.5 else batch
