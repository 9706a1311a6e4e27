"""What all formats are read into: a file's points as named columns."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from o3d_lepard.points import MOST_POINTS

POSITIONS, NORMALS, COLOURS = ("x", "y", "z"), ("nx", "ny", "nz"), ("red", "green", "blue")

_USUAL_NAMES = {
    **{name: name for name in (*POSITIONS, *NORMALS, *COLOURS, "intensity")},
    **{f"normal{gap}{axis}": f"n{axis}" for axis in POSITIONS for gap in ("", "_")},
    **{f"diffuse_{colour}": colour for colour in COLOURS},
}

type Columns = dict[str, np.ndarray]


class Scan(NamedTuple):
    columns: Columns
    triangles: np.ndarray | None = None
    las_header: Any = None  # laspy's, with the point format
    coordinate_system: Sequence[Any] = ()  # LAS records

    @property
    def points(self) -> np.ndarray:
        return stacked(self.columns, POSITIONS)

    def has(self, names: Iterable[str]) -> bool:
        return self.columns.keys() >= set(names)


def stacked(columns: Columns, names: Iterable[str]) -> np.ndarray:
    return np.stack([columns[name] for name in names], 1, dtype=np.float64)


def unstacked(table: np.ndarray, names: Iterable[str]) -> Columns:
    return dict(zip(names, table.T, strict=True))


def usual_name(name: str) -> str:
    return _USUAL_NAMES.get(name.lower(), name)


def full_colour(columns: Columns) -> int:
    """The value that stands for white. Writers choose the range freely, whatever the type."""
    largest = max(np.nan_to_num(columns[name]).max() for name in COLOURS)
    has_fractions = any(columns[name].dtype.kind == "f" for name in COLOURS)
    return 65535 if largest > 255 else 1 if largest <= 1 and has_fractions else 255


def colours_up_to(white: int, columns: Columns) -> Columns:
    factor, kind = white / full_colour(columns), np.min_scalar_type(white)
    return {name: np.round(np.nan_to_num(columns[name] * factor)).astype(kind) for name in COLOURS}


def with_byte_colours(scan: Scan) -> Columns:
    """Readers of PLY and PCD expect bytes. Finer colours stay too, under other names."""
    if not scan.has(COLOURS):
        return scan.columns
    rounded, factor = colours_up_to(255, scan.columns), full_colour(scan.columns) / 255
    is_exact = all(np.allclose(rounded[name] * factor, scan.columns[name], 0, 1e-6) for name in COLOURS)
    return scan.columns | rounded | ({} if is_exact else {f"{n}_value": scan.columns[n] for n in COLOURS})


def narrowed(values: np.ndarray, *kinds: np.typing.DTypeLike) -> np.ndarray:
    """In the first of the types that holds every value."""
    with np.errstate(invalid="ignore", over="ignore"):
        options = (values.astype(kind) for kind in kinds)
        return next((own for own in options if np.array_equal(own, values, equal_nan=True)), values)


def check_count(promised: int, held: int) -> None:
    if promised <= 0:
        raise ValueError("it holds no points")
    if held < promised:
        raise ValueError(f"it is cut short: its header promises {promised:,} points, and it holds {held:,}")
    if promised > MOST_POINTS:
        raise ValueError(f"it has {promised:,} points, and the limit is {MOST_POINTS:,}; thin it first")


def fan_triangles(polygons: Iterable[np.ndarray], vertex_count: int) -> np.ndarray | None:
    """From tables of polygons, each with one number of corners."""
    fans = [table[:, [0, k, k + 1]] for table in polygons for k in range(1, table.shape[1] - 1)]
    if not sum(map(len, fans)):
        return None
    triangles = np.concatenate(fans)
    if not 0 <= triangles.min() <= triangles.max() < vertex_count:
        raise ValueError("its faces name vertices that it does not have")
    return triangles.astype(np.int32)
