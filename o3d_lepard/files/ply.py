"""The vertices of a PLY file."""

from itertools import pairwise
from typing import BinaryIO

import numpy as np

from o3d_lepard.files.columns import (
    Columns,
    check_ends,
    read_binary_rows,
    read_header,
    read_text_rows,
    row_type,
)

_NAMES = {
    "i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort",
    "i4": "int", "u4": "uint", "f4": "float", "f8": "double",
}  # fmt: skip
_TYPES = {name: kind for kind, name in _NAMES.items()} | {np.dtype(k).name: k for k in (*_NAMES, "i8", "u8")}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


def read_ply(file: BinaryIO) -> Columns:
    header = read_header(file, "end_header")
    encoding = {words[0]: words[1:] for words in header}["format"][0].lower()
    starts = [index for index, words in enumerate(header) if words[0] in ("element", "end_header")]
    _, element, count = header[starts[0]] if len(starts) > 1 else ("", "missing", "")
    if element.lower() != "vertex":
        raise ValueError(f"its first element must be vertex, and is {element}")
    properties = [words for words in header[starts[0] : starts[1]] if words[0] == "property"]
    if lists := [words[-1] for words in properties if words[1] == "list"]:
        raise ValueError(f"its vertices have the list {lists[0]}, and only single values are supported")
    row = row_type((words[2], _BYTE_ORDERS[encoding] + _TYPES[words[1].lower()]) for words in properties)
    later = [
        (int(header[start][2]), [words[1].lower() for words in header[start:end] if words[0] == "property"])
        for start, end in pairwise(starts[1:])
        if int(header[start][2]) > 0
    ]
    if encoding == "ascii":
        return read_text_rows(file, row, int(count), is_last=not later)
    columns = read_binary_rows(file, row, int(count))
    if not any("list" in kinds for _, kinds in later):  # else the header does not tell the length
        check_ends(file, sum(rows * int(_TYPES[kind][1]) for rows, kinds in later for kind in kinds))
    return columns


def write_ply(columns: Columns, file: BinaryIO) -> None:
    storable = {}
    for name, values in columns.items():
        if values.dtype.str[1:] in _NAMES:
            storable[name] = values
        else:  # PLY has no 64-bit integers, and a double would round a timestamp
            storable[f"{name}_high"] = (values >> 32).astype(f"{values.dtype.kind}4")
            storable[f"{name}_low"] = values.astype("u4")
    kinds = {name: values.dtype.str[1:] for name, values in storable.items()}
    rows = np.rec.fromarrays(list(storable.values()), [(name, f"<{kind}") for name, kind in kinds.items()])
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(rows)}",
        *(f"property {_NAMES[kind]} {name}" for name, kind in kinds.items()),
        "end_header\n",
    ]
    file.write("\n".join(header).encode("latin-1"))
    rows.tofile(file)
