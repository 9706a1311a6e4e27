"""A generated body's regions, which the network learns to name: its slices at rest, along each axis."""

import numpy as np
from torch import Tensor

_SLICES = 8
PERSON, ANIMAL = 0, _SLICES  # the first region of each
REGIONS = 2 * _SLICES
NO_REGION = -1


def regions_of(vertices: np.ndarray, first: int) -> np.ndarray:
    """V x 3, with as many vertices in each slice."""
    return first + _SLICES * vertices.argsort(0).argsort(0) // len(vertices)


def mirrored_regions(regions: Tensor) -> Tensor:
    """Swaps left and right."""
    swapped, sides = regions.clone(), regions[..., 1]
    swapped[..., 1] += (_SLICES - 1 - 2 * (sides % _SLICES)) * (sides != NO_REGION)
    return swapped
