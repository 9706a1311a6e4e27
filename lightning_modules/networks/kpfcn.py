"""The published Lepard's backbone: kernel point convolutions over four levels, and one step back up."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from o3d_lepard.radius_pyramid import LEVELS, MATCHED_LEVEL, RADIUS, RadiusPyramid

KERNEL_POINTS = 15
KERNEL_RADIUS = 0.66  # the outer points' mean, in convolution radii
_REACH = 2.0  # of a kernel point, in cells
_FAR = 1e3  # where padding lies
_SLOPE = 0.1


class Neighbourhood(NamedTuple):
    queries: Tensor  # Q x 3
    points: Tensor  # N x 3
    table: Tensor  # Q x K


def _padded(values: Tensor, filling: float = 0.0) -> Tensor:
    return F.pad(values, (0, 0, 0, 1), value=filling)


def _pieces(count: int, *arrays: Tensor) -> list[list[Tensor]]:
    """Gathered neighbours are dozens of times as large as the features, so queries go in pieces."""
    ends = [arrays[0].shape[0] * k // count for k in range(count + 1)]
    return [[array[ends[k] : ends[k + 1]] for array in arrays] for k in range(count)]


def _normalise(x: Tensor) -> Tensor:
    """Over all the stacked points, so a cloud's features depend on its partner."""
    centred = x - x.mean(0)
    return centred * ((centred * centred).mean(0) + 1e-5).rsqrt()


def _activate(x: Tensor) -> Tensor:
    return F.leaky_relu(_normalise(x), _SLOPE)


def _new_kernel_points(radius: float) -> Tensor:
    """A centre, two poles and two staggered rings of six, which mutual repulsion leads to; then disturbed."""
    pans = torch.arange(12) * math.pi / 6 + 2 * math.pi * torch.rand(())
    heights = 0.47 * (-1.0) ** torch.arange(12)
    rings = torch.stack(
        [pans.cos() * (1 - heights**2).sqrt(), pans.sin() * (1 - heights**2).sqrt(), heights], 1
    )
    points = torch.cat([torch.tensor([[0.0, 0, 0], [0, 0, 1], [0, 0, -1]]), rings])
    return (KERNEL_RADIUS * points + 0.01 * torch.randn_like(points)) * radius


class KPConv(nn.Module):
    kernel_points: Tensor

    def __init__(self, given: int, width: int, cell: float, pieces: int) -> None:
        super().__init__()
        self.reach, self.pieces = _REACH * cell, pieces
        bound = (given * width) ** -0.5
        self.weights = nn.Parameter(torch.empty(KERNEL_POINTS, given, width).uniform_(-bound, bound))
        self.register_buffer("kernel_points", _new_kernel_points(RADIUS * cell))

    def forward(self, x: Tensor, around: Neighbourhood) -> Tensor:
        # The authors divide by the neighbours whose features sum to more than zero.
        counts = F.embedding(around.table, _padded((x.sum(1, keepdim=True) > 0).to(x.dtype))).sum(1)
        x, points, results = _padded(x), _padded(around.points, _FAR), []
        for queries, table in _pieces(self.pieces, around.queries, around.table):
            offsets = (F.embedding(table, points) - queries[:, None]) / self.reach
            gathered = self._influences(offsets).mT.to(x.dtype) @ F.embedding(table, x)
            results.append(gathered.flatten(1) @ self.weights.flatten(0, 1))
        return torch.cat(results) / counts.clamp(min=1)

    def _influences(self, offsets: Tensor) -> Tensor:
        """Q x K x 15. The squared gaps come from one matrix product, in full precision."""
        with torch.autocast(offsets.device.type, enabled=False):
            kernel, flat = self.kernel_points / self.reach, offsets.flatten(0, 1)
            factors = torch.cat([-2 * kernel.T, torch.ones_like(kernel.T)])
            squared = torch.addmm((kernel * kernel).sum(1), torch.cat([flat, flat * flat], 1), factors)
            return (1 - squared.clamp(0, 1).sqrt()).unflatten(0, offsets.shape[:2])


class FirstBlock(nn.Module):
    def __init__(self, width: int, cell: float, pieces: int) -> None:
        super().__init__()
        self.conv = KPConv(1, width, cell, pieces)

    def forward(self, x: Tensor, around: Neighbourhood) -> Tensor:
        return _activate(self.conv(x, around))


class ResidualBlock(nn.Module):
    def __init__(self, given: int, width: int, cell: float, pieces: int, strided: bool = False) -> None:
        super().__init__()
        self.strided = strided
        self.enter = nn.Linear(given, width // 4, bias=False)
        self.conv = KPConv(width // 4, width // 4, cell, pieces)
        self.leave = nn.Linear(width // 4, width, bias=False)
        self.skip = nn.Linear(given, width, bias=False) if given != width else None

    def forward(self, x: Tensor, around: Neighbourhood) -> Tensor:
        change = _normalise(self.leave(_activate(self.conv(_activate(self.enter(x)), around))))
        if self.strided:  # padding takes part, as zeros
            padded = _padded(x)
            x = torch.cat(
                [F.embedding(own, padded).amax(1) for (own,) in _pieces(self.conv.pieces, around.table)]
            )
        return F.leaky_relu(change + (x if self.skip is None else _normalise(self.skip(x))), _SLOPE)


class KPFCN(nn.Module):
    def __init__(self, base_width: int, width: int, cell: float) -> None:
        super().__init__()
        blocks = [FirstBlock(base_width // 2, cell, 8), ResidualBlock(base_width // 2, base_width, cell, 8)]
        for level in range(1, LEVELS):
            given, pieces = base_width << (level - 1), 8 >> level
            blocks += [
                ResidualBlock(given, given, cell * 2 ** (level - 1), 2 * pieces, strided=True),
                ResidualBlock(given, 2 * given, cell * 2**level, pieces),
                ResidualBlock(2 * given, 2 * given, cell * 2**level, pieces),
            ]
        self.blocks = nn.ModuleList(blocks)
        self.decode = nn.Linear(12 * base_width, 4 * base_width, bias=False)
        self.out = nn.Linear(4 * base_width, width)

    def forward(self, pyramid: RadiusPyramid[Tensor]) -> Tensor:
        """The features of the matched level."""
        points, level = pyramid.points, 0
        x = kept = torch.ones_like(points[0][:, :1])
        for block in self.blocks:
            if getattr(block, "strided", False):
                kept = x if level == MATCHED_LEVEL else kept
                x = block(x, Neighbourhood(points[level + 1], points[level], pyramid.pools[level]))
                level += 1
            else:
                x = block(x, Neighbourhood(points[level], points[level], pyramid.neighbours[level]))
        return self.out(
            _activate(self.decode(torch.cat([F.embedding(pyramid.parents, _padded(x)), kept], 1)))
        )
