"""Muon for the weight matrices and AdamW for the rest."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class MuonWithAdamW(torch.optim.Optimizer):
    """One optimiser, because Lightning accumulates, clips and schedules by itself only for one."""

    def __init__(self, parameters: Iterable[Tensor], rate: float, weight_decay: float) -> None:
        matrices: list[Tensor] = []
        rest: list[Tensor] = []
        for parameter in parameters:
            (matrices if parameter.ndim == 2 and min(parameter.shape) >= 32 else rest).append(parameter)
        self._parts = (
            torch.optim.Muon(matrices, rate, weight_decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, rate, weight_decay=0, foreach=True),
        )
        super().__init__([part.param_groups[0] for part in self._parts], {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for part, group in zip(self._parts, self.param_groups, strict=True):
            part.param_groups, part.state = [group], self.state  # loading a checkpoint replaces both
            part.step()
        return loss
