"""A file's points as named columns, from the text or binary rows that PLY and PCD share."""

import os
from collections.abc import Iterable
from itertools import islice
from typing import BinaryIO

import numpy as np

POSITIONS, NORMALS, COLOURS = ("x", "y", "z"), ("nx", "ny", "nz"), ("red", "green", "blue")

_USUAL_NAMES = {
    **{name: name for name in (*POSITIONS, *NORMALS, *COLOURS)},
    **{f"normal_{axis}": f"n{axis}" for axis in POSITIONS},
    **{f"diffuse_{colour}": colour for colour in COLOURS},
}
_MOST_HEADER_LINES = 10_000
_MOST_PADDING = 1 << 16  # PCL fills up a memory page

type Columns = dict[str, np.ndarray]


def stacked(columns: Columns, names: Iterable[str]) -> np.ndarray:
    return np.stack([columns[name] for name in names], 1, dtype=np.float64)


def read_header(file: BinaryIO, last_word: str) -> list[list[str]]:
    """Each line's words, the first in lower case."""
    header = []
    for line in islice(iter(lambda: file.readline(4096), b""), _MOST_HEADER_LINES):
        if words := line.decode("latin-1").split():
            header.append([words[0].lower(), *words[1:]])
            if header[-1][0] == last_word.lower():
                return header
    raise ValueError(f"it has no header that ends in {last_word}")


def row_type(fields: Iterable[tuple[str, str]]) -> np.dtype:
    """From names and NumPy types. Positions, normals and colours get their usual names."""
    return np.dtype([(_USUAL_NAMES.get(name.lower(), name), kind) for name, kind in fields])


def read_binary_rows(file: BinaryIO, row: np.dtype, count: int) -> Columns:
    check_count(count, bytes_left(file) // row.itemsize)
    rows = np.fromfile(file, row, count)
    return {name: rows[name] for name in row.names or ()}


def read_text_rows(file: BinaryIO, row: np.dtype, count: int, is_last: bool) -> Columns:
    """Text keeps all its digits, whatever type the header names."""
    lines = (line for line in file if line.lstrip()[:1] not in b"#\x1a")
    rows = [line.replace(b"(ind)", b"") for line in islice(lines, max(0, count))]  # NaN on Windows
    check_count(count, len(rows))
    if is_last and next(lines, None):
        raise ValueError(f"it has more rows than the {count:,} that its header promises")
    table, names = np.loadtxt(rows, ndmin=2), row.names or ()
    if table.shape[1] != len(names):
        raise ValueError(f"its header names {len(names)} columns, and its rows have {table.shape[1]}")
    columns = {name: _narrowed(values, row[name]) for name, values in zip(names, table.T, strict=True)}
    for place, name in enumerate(names):
        if row[name].kind in "iu" and row[name].itemsize == 8:  # a double would round a timestamp
            columns[name] = np.loadtxt(rows, row[name], usecols=place, ndmin=1)
    return columns


def check_ends(file: BinaryIO, expected: int) -> None:
    """Bytes beyond the `expected` ones, unless they are padding, mean that the header is wrong."""
    extra = bytes_left(file) - expected
    file.seek(expected, os.SEEK_CUR)
    if extra > 0 and (extra > _MOST_PADDING or file.read().strip(b"\0\x1a \t\r\n")):
        raise ValueError(f"it has {extra:,} more bytes than its header accounts for")


def bytes_left(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


def check_count(promised: int, held: int) -> None:
    if promised <= 0:
        raise ValueError("it holds no points")
    if held < promised:
        raise ValueError(f"it is cut short: its header promises {promised:,} points, and it holds {held:,}")


def _narrowed(values: np.ndarray, kind: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = values.astype(kind)
    return narrow if np.array_equal(narrow, values, equal_nan=True) else values
