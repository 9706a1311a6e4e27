"""Voxel thinning by a hash table, since `Unique` has no CUDA kernel, and neighbours by brute force.

Two cells that hash alike are rare; one of them is then lost. Clouds are B x N x 3, and voxel sizes B.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from o3d_lepard.surface import grid_rotation

GOLDEN = 0.6180339887
GROUP = 16  # a cloud with a multiple of this many rows is searched faster
_SLOTS_PER_CELL = 48
_FAR = 1e12  # a squared distance
_ROTATION = torch.from_numpy(grid_rotation(0)).float()


class Cloud(NamedTuple):
    points: Tensor  # zero where not valid
    valid: Tensor  # B x N


class Cells(NamedTuple):
    leader: Tensor  # B x N: the row that stands for each point's cell
    is_member: Tensor
    slot: Tensor

    @property
    def is_leader(self) -> Tensor:
        return self.is_member & (self.leader == torch.arange(self.leader.shape[1]))


def room_for(count: float) -> int:
    return GROUP * round(count / GROUP)


def find_cells(cloud: Cloud, voxel: Tensor, capacity: int) -> Cells:
    """The table is a cube of cells that space wraps around, so only cells that are far apart collide."""
    side = round((_SLOTS_PER_CELL * capacity) ** (1 / 3))
    cell = ((_ROTATION.T / voxel[:, None, None]) @ cloud.points.mT).floor()
    lap = ((cell + 0.5) / side).floor()
    slot = (torch.tensor([[1.0, side, side**2]]) @ (cell - side * lap).clamp(0.0, side - 1.0))[:, 0]
    signature = (torch.tensor([[1.0, 101, 101**2]]) @ lap)[:, 0]
    place = torch.where(cloud.valid, slot, side**3).long()
    rows = torch.arange(place.shape[1], dtype=torch.int32).expand_as(place)
    table = rows[:, :1].expand(-1, side**3 + 1).scatter(1, place, rows)
    leader = table.gather(1, place).long()
    return Cells(leader, cloud.valid & (signature.gather(1, leader) == signature), slot)


def count_cells(cloud: Cloud, voxel: Tensor, capacity: int) -> Tensor:
    return find_cells(cloud, voxel, capacity).is_leader.float().sum(1)


def cell_sizes(cells: Cells) -> Tensor:
    """B x N, at the leaders' rows."""
    members = cells.is_member.float()
    return (0 * members).scatter_add(1, cells.leader, members)


def thin(cloud: Cloud, voxel: Tensor, capacity: int) -> Cloud:
    """The cells' means. The valid ones come first, and any first few of them are spread evenly."""
    cells = find_cells(cloud, voxel, capacity)
    spread = cells.slot.double() * GOLDEN
    priority, rows = (cells.is_leader.float() * (1 + (spread - spread.floor()).float())).topk(capacity)
    valid, members = priority > 0, cloud.points.mT * cells.is_member.float()[:, None]
    sums = (0 * members).scatter_add(2, cells.leader[:, None].expand(-1, 3, -1), members)
    scales = valid.float() / cell_sizes(cells).gather(1, rows).clamp(min=1)
    return Cloud((sums.gather(2, rows[:, None].expand(-1, 3, -1)) * scales[:, None]).mT, valid)


def nearest(queries: Tensor, cloud: Cloud, count: int) -> Tensor:
    """B x Q x count rows of the cloud, the nearest first."""
    squares = torch.where(cloud.valid, (cloud.points * cloud.points).sum(-1), _FAR)
    left = torch.cat([queries, torch.ones_like(queries[..., :1])], -1)
    ranks = left @ torch.cat([-2 * cloud.points.mT, squares[:, None]], 1)
    groups, left_over = divmod(ranks.shape[2], GROUP)
    if left_over or groups < 4 * count:
        return ranks.topk(count, largest=False).indices
    # A minimum is far quicker than TopK, and the nearest points lie in the groups with the least ones.
    grouped = ranks.unflatten(2, (GROUP, groups))
    likely = grouped.amin(2).topk(count, largest=False).indices
    rows = (likely[:, :, None] + torch.arange(0, ranks.shape[2], groups)[:, None]).flatten(2)
    return rows.gather(2, ranks.gather(2, rows).topk(count, largest=False).indices)
