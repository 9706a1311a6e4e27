"""The header lines and the text or binary rows that PLY and PCD share."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO

import numpy as np

from o3d_lepard.files.columns import Columns, check_count, narrowed, usual_name

_MOST_HEADER_LINES = 10_000
_MOST_PADDING = 1 << 16  # PCL fills up a memory page


def read_header(file: BinaryIO, last_word: str) -> list[list[str]]:
    """Each line's words, the first in lower case."""
    header = []
    for line in islice(iter(lambda: file.readline(4096), b""), _MOST_HEADER_LINES):
        if words := line.decode(errors="replace").split():
            header.append([words[0].lower(), *words[1:]])
            if header[-1][0] == last_word.lower():
                return header
    raise ValueError(f"it has no header that ends in {last_word}")


def row_type(fields: Iterable[tuple[str, str]]) -> np.dtype:
    """From names and NumPy types. Positions, normals and colours get their usual names."""
    return np.dtype([(usual_name(name), kind) for name, kind in fields])


def read_binary_rows(file: BinaryIO, row: np.dtype, count: int) -> Columns:
    check_count(count, bytes_left(file) // row.itemsize)
    rows = np.fromfile(file, row, count)
    return {name: rows[name] for name in row.names or ()}


def read_text_rows(file: BinaryIO, row: np.dtype, count: int) -> Columns:
    """Text keeps all its digits, whatever type the header names."""
    if count * row.itemsize > 8 * bytes_left(file):
        raise ValueError(
            f"it is cut short: it is too small for the {count:,} points that its header promises"
        )
    check_count(count, count)
    rows = [line.replace(b"(ind)", b"") for line in islice(filled_lines(file), count)]  # NaN on Windows
    check_count(count, len(rows))
    table, names = np.loadtxt(rows, ndmin=2), row.names or ()
    if table.shape[1] != len(names):
        raise ValueError(f"its header names {len(names)} columns, and its rows have {table.shape[1]}")
    columns = {name: narrowed(values, row[name]) for name, values in zip(names, table.T, strict=True)}
    for place, name in enumerate(names):
        if row[name].kind in "iu" and row[name].itemsize == 8:  # a double would round a timestamp
            columns[name] = np.loadtxt(rows, row[name], usecols=place, ndmin=1)
    return columns


def check_ends(file: BinaryIO, is_text: bool) -> None:
    """Anything left but padding means that the header is wrong."""
    if is_text:
        if next(filled_lines(file), None):
            raise ValueError("it has more rows than its header promises")
    elif (extra := bytes_left(file)) > _MOST_PADDING or file.read().strip(b"\0\x1a \t\r\n"):
        raise ValueError(f"it has {extra:,} more bytes than its header accounts for")


def bytes_left(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


def filled_lines(file: BinaryIO) -> Iterator[bytes]:
    return (line for line in file if line.lstrip()[:1] not in b"#\x1a")


def write_binary_rows(header: Iterable[str], columns: Columns, file: BinaryIO) -> None:
    row = [(name, values.dtype.newbyteorder("<")) for name, values in columns.items()]
    file.write("".join(f"{line}\n" for line in header).encode())
    np.rec.fromarrays(list(columns.values()), row).tofile(file)


def one_word(name: str) -> str:
    return "_".join(name.split())
