"""Coordinates as users give them, and which of them can be used."""

import numpy as np

from o3d_lepard.errors import CloudError

FEWEST_POINTS = 32
MOST_POINTS = 200_000_000
LARGEST = 1e100  # beyond it squares overflow; some scanners mark a missing point with the largest double
_MESH_SAMPLES = 100_000


def as_points(values: object) -> np.ndarray:
    """A float64 N x 3 copy."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise CloudError("expected N x 3 coordinates, got rows of different lengths") from error
    if array.dtype.kind not in "fiu":
        given = f"an array of {array.dtype}" if array.ndim else type(values).__name__
        raise CloudError(f"expected an Open3D cloud or mesh, a path or N x 3 numbers, got {given}")
    if array.size and (array.ndim != 2 or array.shape[1] != 3):
        raise CloudError(f"expected N x 3 coordinates, got shape {array.shape}")
    return np.array(array, np.float64, order="C").reshape(-1, 3)


def finite_rows(points: np.ndarray) -> np.ndarray:
    """Those that are neither NaN nor beyond `LARGEST`."""
    if not len(points) or (points.min() > -LARGEST and points.max() < LARGEST):
        return np.arange(len(points))
    return np.flatnonzero((np.abs(points) < LARGEST).all(1))


def sample_triangles(corners: np.ndarray) -> np.ndarray:
    """Evenly over the area: a CAD model's vertices say little about its faces."""
    edges = corners[:, 1:] - corners[:, :1]
    areas = np.nan_to_num(np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1), posinf=0)
    if not areas.any():
        raise CloudError("its triangles have no area")
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(areas), _MESH_SAMPLES, p=areas / areas.sum())
    return corners[chosen, 0] + np.einsum(
        "ne,nec->nc", rng.dirichlet([1, 1, 1], _MESH_SAMPLES)[:, 1:], edges[chosen]
    )
