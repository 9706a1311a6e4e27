"""From whatever the user holds to a prepared cloud."""

import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from o3d_lepard.errors import CloudError
from o3d_lepard.files import read_scan
from o3d_lepard.files.columns import Scan
from o3d_lepard.parallel import both
from o3d_lepard.points import FEWEST_POINTS, LARGEST, MOST_POINTS, as_points, finite_rows, sample_triangles
from o3d_lepard.surface import Surface

if TYPE_CHECKING:
    import open3d as o3d

_REMEMBERED = 16

type CloudLike = (
    o3d.geometry.PointCloud
    | o3d.t.geometry.PointCloud
    | o3d.geometry.TriangleMesh
    | o3d.t.geometry.TriangleMesh
    | ArrayLike
    | os.PathLike[str]
    | Scan
    | PreparedCloud
)


class PreparedCloud:
    """All the work on a cloud that needs no partner.

    `points` is its own copy of the given rows. `samples` are the finite ones, or points on a mesh's faces.
    """

    def __init__(self, points: np.ndarray, triangles: np.ndarray | None = None) -> None:
        self.points, self.is_mesh = points, triangles is not None
        usable = points if triangles is None else sample_triangles(points[triangles])
        if len(rows := finite_rows(usable)) < len(usable):
            usable = usable[rows]
        if len(usable) < FEWEST_POINTS:
            lost = (
                f", of which {len(usable)} are finite and below {LARGEST:g}"
                if len(usable) < len(points)
                else ""
            )
            found = f"it has {len(points)} points{lost}" if len(points) else "it is empty"
            raise CloudError(f"{found}; registration needs at least {FEWEST_POINTS}")
        if np.abs(usable[-1] - usable[0]).max() < 1 / LARGEST and np.ptp(usable, axis=0).max() < 1 / LARGEST:
            raise CloudError("all its points are the same point")
        self.samples, self.surface = usable, Surface(usable)
        _check_precision(usable, self.surface)
        _check_not_degrees(self.surface)
        if len(self.surface.points) < FEWEST_POINTS:
            raise CloudError(f"it has fewer than {FEWEST_POINTS} distinct points")
        self._memory: dict[Hashable, Any] = {}

    def remember[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keeps the latest few results that depend on a partner only through `key`, such as voxel sizes."""
        value = self._memory.get(key)
        if value is None:
            value = compute()
            # A new dictionary, so that threads need no lock; at worst one of them computes again.
            self._memory = dict([*self._memory.items(), (key, value)][-_REMEMBERED:])
        return value

    def sharpened(self, voxel: float) -> PreparedCloud:
        """The same cloud, thinned no more coarsely than about `voxel`."""
        steps = int(np.ceil(2 * np.log2(self.surface.voxel / voxel)))  # few sizes, so that they recur

        def sharpen() -> PreparedCloud:
            cloud = copy(self)
            cloud.surface = Surface(self.samples, self.surface.voxel / 2 ** (steps / 2))
            return cloud

        return self.remember(("sharpened", steps), sharpen) if steps > 0 else self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory": {}}

    def __repr__(self) -> str:
        return f"PreparedCloud with {len(self.points):,} points"


def prepare(cloud: CloudLike) -> PreparedCloud:
    """Cleans, centres and thins a cloud once, for use with any number of partners."""
    return prepare_as("the cloud", cloud)


def prepare_pair(source: CloudLike, target: CloudLike, threads: int) -> tuple[PreparedCloud, PreparedCloud]:
    return both(partial(prepare_as, "the source", source), partial(prepare_as, "the target", target), threads)


def prepare_as(name: str, cloud: CloudLike) -> PreparedCloud:
    """`name` is what an error calls the cloud."""
    if isinstance(cloud, PreparedCloud):
        return cloud
    cloud = _read(cloud)
    with _naming(name):
        given, triangles = _coordinates_and_triangles(cloud)
        return PreparedCloud(_limited_points(given), triangles)


def coordinates(name: str, cloud: CloudLike) -> np.ndarray:
    """A float64 N x 3 copy, row for row."""
    if isinstance(cloud, PreparedCloud):
        return cloud.points
    cloud = _read(cloud)
    with _naming(name):
        points = _limited_points(_coordinates_and_triangles(cloud)[0])
        if not len(points):
            raise CloudError("it is empty")
        return points


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except CloudError as error:
        raise CloudError(f"cannot register {name}: {error}") from None


def _limited_points(given: object) -> np.ndarray:
    if isinstance(given, np.ndarray) and given.size > 3 * MOST_POINTS:
        raise CloudError(f"it has more than {MOST_POINTS:,} points; thin it first")
    return as_points(given)


def _check_precision(points: np.ndarray, surface: Surface) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        step = float(np.spacing(np.float32(np.abs(surface.centre).max())))
    if step > surface.radius / 20 and np.array_equal(points, points.astype(np.float32)):
        raise CloudError(
            f"it lies far from the origin in single precision, which has rounded it to steps of {step:g}; "
            "export it again in double precision, or with the offset taken off"
        )


def _check_not_degrees(surface: Surface) -> None:
    *flat, height = surface.points.std(0)
    away = np.abs(surface.centre[:2]).max()
    if 0 < max(flat) < 1e-3 * min(height, away) and away <= 360:
        raise CloudError("its x and y seem to be longitude and latitude; project it, so that all are lengths")


def _read(cloud: CloudLike) -> CloudLike:
    return read_scan(Path(cloud)) if isinstance(cloud, str | os.PathLike) else cloud


def _coordinates_and_triangles(cloud: Any) -> tuple[object, np.ndarray | None]:
    if isinstance(cloud, Scan):
        return cloud.points, cloud.triangles
    if "open3d" not in sys.modules:  # so this is not one of its types, and it is slow to load
        return cloud, None
    from o3d_lepard.files.clouds import coordinates_and_triangles

    return coordinates_and_triangles(cloud)
