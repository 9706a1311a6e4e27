"""From raw points to the network's pyramids. A batch holds all its sources, and then all its targets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from o3d_lepard.exports.standalone.thinning import (
    GOLDEN,
    Cloud,
    cell_sizes,
    count_cells,
    find_cells,
    nearest,
    room_for,
    thin,
)
from o3d_lepard.points import FEWEST_POINTS
from o3d_lepard.pyramid import LEVELS, LINKS, Pyramid
from o3d_lepard.surface import MOST_KEPT, VOXELS_PER_RADIUS

LARGEST = 1e18  # a row with a larger coordinate is ignored, like one that is not finite
_SURFACE_POINTS = 24_576
_SAMPLE = 2048
_FARTHEST = 1000  # in radii
_HEADROOM = 1.06  # of a level's rows, over its budget
_FIRST_GUESS = 1 / 12  # of the fine voxel, in radii
_GUESSES = 3, 2, 2
_STEP = 0.55  # a surface's count falls with the square of the voxel, and a sparse one's more slowly


class Prepared(NamedTuple):
    """Lengths are coarse voxels, except in `centres` and `unit`."""

    pyramid: Pyramid[Tensor]
    levels: list[Cloud]
    surface: Cloud
    centres: Tensor  # 2B x 3
    unit: Tensor  # B: the coarse voxel
    is_usable: Tensor  # B


def prepare(source: Tensor, target: Tensor, budgets: Sequence[int]) -> Prepared:
    own, other = _first_thinning(source), _first_thinning(target)
    points, valid, centres, radii = map(torch.cat, zip(own, other, strict=True))
    surface, larger = _without_strays(Cloud(points, valid)), _shared(radii)
    surface = cloud = _scaled(surface, radii / larger)
    levels, voxels, voxel = [], [], _FIRST_GUESS * radii / larger
    for index, (budget, guesses) in enumerate(zip(budgets, _GUESSES, strict=True)):
        capacity, given = room_for(_HEADROOM * budget), cloud.valid.float().sum(1).clamp(min=1)
        wanted = (MOST_KEPT * given).clamp(max=budget)
        voxel = voxel * (given / wanted).sqrt() if index else voxel
        for _ in range(guesses):
            voxel = voxel * (count_cells(cloud, voxel, capacity).clamp(min=1) / wanted) ** _STEP
        voxels.append(voxel := _shared(voxel))
        levels.append(cloud := thin(cloud, voxel, capacity))
    levels = [_scaled(level, 1 / voxel) for level in levels]
    named = dict(zip(LEVELS, levels, strict=True))
    pyramid = Pyramid(
        **{name: level.points for name, level in named.items()},
        voxels=torch.stack(voxels, 1) / voxel[:, None],
        **{f"{a}_to_{b}": nearest(named[a].points, named[b], count) for (a, b), count in LINKS.items()},
    )
    enough = (surface.valid.float().sum(1) >= FEWEST_POINTS) & (cloud.valid.float().sum(1) >= 8)
    is_usable = torch.logical_and(*enough.chunk(2))
    return Prepared(
        pyramid, levels, _scaled(surface, 1 / voxel), centres, (voxel * larger).chunk(2)[0], is_usable
    )


def finite_rows(points: Tensor) -> Cloud:
    valid = points.abs().sum(-1) < LARGEST
    return Cloud(torch.where(valid[..., None], points, 0), valid)


def even_rows(points: Tensor, count: int) -> Tensor:
    """Rows from all over, of which no two in a row are neighbours."""
    # Counted from the data, which is on the device; a shape would have to be copied there.
    size = torch.ones_like(points[0, :, 0]).sum()
    return ((torch.arange(count, dtype=torch.float64) * GOLDEN % 1 * 0.99999).float() * size).long()


def median(values: Tensor, valid: Tensor) -> Tensor:
    """B x C, of B x C x N. Zero where nothing is valid."""
    ordered = (
        torch.where(valid[:, None], values, LARGEST).topk(values.shape[2] // 2 + 1, largest=False).values
    )
    count = valid.float().sum(1)[:, None, None]
    middle = ordered.gather(2, (count / 2).long().expand(-1, values.shape[1], 1))
    return torch.where(count > 0, middle, 0)[..., 0]


def _first_thinning(points: Tensor) -> tuple[Tensor, ...]:
    """The surface about its centre and in units of its radius, with its mask; and those two."""
    sample, valid = finite_rows(points.index_select(1, even_rows(points, _SAMPLE)))
    # A pile of equal rows must not move the medians.
    differs = (sample - sample.roll(1, 1)).abs().sum(-1) > 0
    valid = valid & differs & ((sample - sample.roll(2, 1)).abs().sum(-1) > 0)
    valid = valid & ((sample - sample.roll(-1, 1)).abs().sum(-1) > 0)
    centre = median(sample.mT, valid)
    radius = median((sample - centre[:, None]).norm(dim=-1)[:, None], valid)[:, 0].clamp(min=1 / LARGEST)
    padded = torch.cat([points, torch.full((len(points), _SURFACE_POINTS, 3), torch.inf)], 1)
    scaled = (padded - centre[:, None]) / radius[:, None, None]
    near = scaled.abs().sum(-1) < _FARTHEST
    cloud = Cloud(torch.where(near[..., None], scaled, 0), near)
    return *thin(cloud, torch.full((len(points),), 1 / VOXELS_PER_RADIUS), _SURFACE_POINTS), centre, radius


def _without_strays(cloud: Cloud) -> Cloud:
    cells = find_cells(cloud, torch.full((len(cloud.points),), 0.5), 4096)
    has_company = cells.is_member & (cell_sizes(cells).gather(1, cells.leader) > 2.5)
    valid = cloud.valid & (has_company | ((cloud.points * cloud.points).sum(-1) < 2**2))
    return Cloud(cloud.points * valid.float()[..., None], valid)


def _shared(sizes: Tensor) -> Tensor:
    """The larger of each pair's two, for both."""
    return torch.cat([torch.maximum(*sizes.chunk(2))] * 2)


def _scaled(cloud: Cloud, factor: Tensor) -> Cloud:
    return Cloud(cloud.points * factor[:, None, None], cloud.valid)
