"""The vertices and faces of a PLY file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from o3d_lepard.files.columns import Columns, Scan, fan_triangles, with_byte_colours
from o3d_lepard.files.rows import (
    bytes_left,
    check_ends,
    filled_lines,
    one_word,
    read_binary_rows,
    read_header,
    read_text_rows,
    row_type,
    write_binary_rows,
)

_NAMES = {
    "i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort",
    "i4": "int", "u4": "uint", "f4": "float", "f8": "double",
}  # fmt: skip
_TYPES = {name: kind for kind, name in _NAMES.items()} | {np.dtype(k).name: k for k in (*_NAMES, "i8", "u8")}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class _Property(NamedTuple):
    name: str
    kind: np.dtype
    length: np.dtype | None  # of a list


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


def read(path: Path) -> Scan:
    with path.open("rb") as file:
        header = read_header(file, "end_header")
        encoding = {words[0]: words[1:] for words in header}["format"][0].lower()
        elements = list(_elements(header, _BYTE_ORDERS[encoding]))
        columns, polygons, is_text = {}, [], encoding == "ascii"
        for element in elements:
            lists = [own.name for own in element.properties if own.length is not None]
            if element.name != "vertex":
                tables = _text_lists(file, element) if is_text else _binary_lists(file, element)
                polygons += tables if element.name == "face" else []
            elif lists:
                raise ValueError(
                    f"its vertices have the list {lists[0]}, and only single values are supported"
                )
            else:
                row = row_type((own.name, own.kind.str) for own in element.properties)
                columns = (read_text_rows if is_text else read_binary_rows)(file, row, element.rows)
        check_ends(file, is_text)
    return Scan(columns, fan_triangles(polygons, len(columns.get("x", ()))))


def write(scan: Scan, path: Path) -> None:
    write_parts([with_byte_colours(scan)], len(scan.columns["x"]), path, scan.triangles)


def write_parts(
    parts: Iterable[Columns], count: int, path: Path, triangles: np.ndarray | None = None
) -> None:
    """`count` rows in all, with the same columns in each part."""
    with path.open("wb") as file:
        for number, storable in enumerate(map(_storable, parts)):
            header = ["ply", "format binary_little_endian 1.0", f"element vertex {count}"]
            header += [f"property {_NAMES[values.dtype.str[1:]]} {name}" for name, values in storable.items()]
            if triangles is not None:
                header += [f"element face {len(triangles)}", "property list uchar int vertex_indices"]
            write_binary_rows([] if number else [*header, "end_header"], storable, file)
        if triangles is not None:
            np.rec.fromarrays([np.full(len(triangles), 3), *triangles.T], "u1,<i4,<i4,<i4").tofile(file)


def _storable(columns: Columns) -> Columns:
    storable = {}
    for given, values in columns.items():
        name = one_word(given)
        if values.dtype.kind == "f" and values.itemsize < 4:
            storable[name] = values.astype("f4")
        elif values.dtype.str[1:] in _NAMES:
            storable[name] = values
        else:  # PLY has no 64-bit integers, and a double would round a timestamp
            storable[f"{name}_high"] = (values >> 32).astype(f"{values.dtype.kind}4")
            storable[f"{name}_low"] = values.astype("u4")
    return storable


def _elements(header: list[list[str]], order: str) -> Iterator[_Element]:
    starts = [index for index, words in enumerate(header) if words[0] in ("element", "end_header")]
    for start, end in pairwise(starts):
        properties = []
        for _, *kinds, name in (words for words in header[start:end] if words[0] == "property"):
            *length, kind = (np.dtype(order + _TYPES[k.lower()]) for k in kinds if k.lower() != "list")
            properties.append(_Property(name, kind, length[0] if length else None))
        yield _Element(header[start][1].lower(), int(header[start][2]), properties)


def _text_lists(file: BinaryIO, element: _Element) -> list[np.ndarray]:
    """Each row's first list, in one table for each length."""
    lines = list(islice(filled_lines(file), element.rows))
    places = [place for place, own in enumerate(element.properties) if own.length is not None]
    by_length = defaultdict(list)
    for words in map(bytes.split, lines if places else ()):
        length, *values = words[places[0] :]
        by_length[int(length)].append(values[: int(length)])
    if len(lines) < element.rows or any(len(rows[-1]) < length for length, rows in by_length.items()):
        raise _cut_short(element)
    return [np.array(rows).astype(np.int64) for rows in by_length.values()]


def _binary_lists(file: BinaryIO, element: _Element) -> list[np.ndarray]:
    """Each row's first list, in one table for each run of rows whose lists have the same lengths."""
    tables, left, run = [], element.rows, element.rows
    while left > 0 and element.properties:
        start, row = file.tell(), _next_row_type(file, element)
        file.seek(start)
        rows = np.frombuffer(file.read(min(left, run, bytes_left(file) // row.itemsize) * row.itemsize), row)
        lengths = [rows[name] for name in row.names or () if name.startswith("length")]
        if not len(rows):
            raise _cut_short(element)
        alike = np.append(np.all([own == own[0] for own in lengths] or [np.ones(len(rows))], axis=0), False)
        count = int(alike.argmin())
        tables += [rows[name][:count] for name in row.names or () if name.startswith("list")][:1]
        file.seek(start + count * row.itemsize)
        left, run = left - count, 2 * count + 8
    return tables


def _next_row_type(file: BinaryIO, element: _Element) -> np.dtype:
    fields: list[tuple] = []
    for place, (_, kind, length) in enumerate(element.properties):
        count = 1
        if length is None:
            fields.append((f"value{place}", kind))
        else:
            count = int(np.frombuffer(file.read(length.itemsize), length)[0]) if bytes_left(file) > 0 else -1
            if not 0 <= count * kind.itemsize <= bytes_left(file):
                raise _cut_short(element)
            fields += [(f"length{place}", length), (f"list{place}", kind, (count,))]
        file.seek(count * kind.itemsize, 1)
    return np.dtype(fields)


def _cut_short(element: _Element) -> ValueError:
    return ValueError(f"it is cut short: its header promises {element.rows:,} rows of {element.name}")
