"""Muon for the weight matrices and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


class MuonWithAdamW(torch.optim.Optimizer):
    """One optimiser, because Lightning accumulates, clips and schedules by itself only for one.

    torch's own Muon works in bfloat16, which takes seconds a step on a CPU that has to emulate it.
    """

    def __init__(self, parameters: Iterable[Tensor], rate: float, weight_decay: float) -> None:
        matrices: list[Tensor] = []
        rest: list[Tensor] = []
        for parameter in parameters:
            (matrices if parameter.ndim == 2 and min(parameter.shape) >= 32 else rest).append(parameter)
        self._adamw = torch.optim.AdamW(rest, rate, weight_decay=0, foreach=True)
        super().__init__(
            [{"params": matrices, "lr": rate, "weight_decay": weight_decay}, *self._adamw.param_groups], {}
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        muon, adamw = self.param_groups
        self._adamw.param_groups, self._adamw.state = (
            [adamw],
            self.state,
        )  # loading a checkpoint replaces both
        self._adamw.step()
        by_shape = defaultdict(list)
        for matrix in muon["params"]:
            if matrix.grad is not None:
                by_shape[matrix.shape].append(matrix)
        for matrices in by_shape.values():
            self._muon_step(matrices, muon["lr"], muon["weight_decay"])
        return loss

    @torch.no_grad()
    def _muon_step(self, matrices: list[Any], rate: float, weight_decay: float) -> None:
        ahead = []
        for matrix in matrices:
            if not (state := self.state[matrix]):
                state["momentum_buffer"] = torch.zeros_like(matrix)
            ahead.append(
                matrix.grad.lerp(state["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
            )
        # This factor gives the updates the size of AdamW's, so that one rate serves both.
        updates = _orthogonalised(torch.stack(ahead)) * (0.2 * max(matrices[0].shape) ** 0.5)
        for matrix, update in zip(matrices, updates, strict=True):
            matrix.mul_(1 - rate * weight_decay).sub_(update, alpha=rate)


def _orthogonalised(x: Tensor) -> Tensor:
    """A stack of matrices, with their singular values brought near one."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalised(x.mT).mT
    a, b, c = _NEWTON_SCHULZ
    with torch.autocast(x.device.type, enabled=False):
        x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
