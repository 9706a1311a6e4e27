"""The points of a PCD file, the Point Cloud Library's format."""

import struct
from pathlib import Path
from typing import BinaryIO

import lzf
import numpy as np

from o3d_lepard.files.columns import COLOURS, NORMALS, Columns, Scan, check_count, with_byte_colours
from o3d_lepard.files.rows import (
    bytes_left,
    check_ends,
    one_word,
    read_binary_rows,
    read_header,
    read_text_rows,
    row_type,
    write_binary_rows,
)

_PADDING = "_"
_MOST_VALUES = 10_000  # per point
_MOST_EXPANSION = 90  # of LZF


def read(path: Path) -> Scan:
    with path.open("rb") as file:
        return Scan(_read_columns(file))


def write(scan: Scan, path: Path) -> None:
    given = with_byte_colours(scan).items()
    columns = {f"normal_{name[1]}" if name in NORMALS else one_word(name): own for name, own in given}
    if scan.has(COLOURS):
        red, green, blue = (columns[name].astype("<u4") for name in COLOURS)
        columns = {name: own for name, own in columns.items() if name not in COLOURS}
        columns["rgb"] = (red << 16 | green << 8 | blue).view("<f4")
    header = {
        "VERSION": [0.7],
        "FIELDS": columns,
        "SIZE": [own.itemsize for own in columns.values()],
        "TYPE": [own.dtype.kind.upper() for own in columns.values()],
        "COUNT": [1] * len(columns),
        "WIDTH": [len(columns["x"])],
        "HEIGHT": [1],
        "VIEWPOINT": [0, 0, 0, 1, 0, 0, 0],
        "POINTS": [len(columns["x"])],
        "DATA": ["binary"],
    }
    with path.open("wb") as file:
        write_binary_rows((" ".join(map(str, [key, *words])) for key, words in header.items()), columns, file)


def _read_columns(file: BinaryIO) -> Columns:
    header = {words[0]: words[1:] for words in read_header(file, "DATA")}
    names, encoding = header["fields"], header["data"][0].lower()
    counts = [int(count) for count in header.get("count", ["1"] * len(names))]
    if (
        not len(names) == len(counts) == len(header["type"]) == len(header["size"])
        or sum(counts) > _MOST_VALUES
    ):
        raise ValueError("its header's FIELDS, SIZE, TYPE and COUNT do not agree")
    points = (
        int(header["points"][0]) if "points" in header else int(header["width"][0]) * int(header["height"][0])
    )
    kinds = [f"<{kind.lower()}{size}" for kind, size in zip(header["type"], header["size"], strict=True)]
    if unknown := set(kinds) - {"<f4", "<f8", *(f"<{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8))}:
        raise ValueError(f"its header names the unknown type {unknown.pop()[1:].upper()}")
    row = row_type(
        (f"{name} {field} {k}" if name == _PADDING else name if count == 1 else f"{name}_{k}", kind)
        for field, (name, kind, count) in enumerate(zip(names, kinds, counts, strict=True))
        for k in range(count)
    )
    match encoding:
        case "ascii":
            columns = read_text_rows(file, row, points)
            check_ends(file, is_text=True)
        case "binary":
            columns = read_binary_rows(file, row, points)
            check_ends(file, is_text=False)
        case "binary_compressed":
            columns = _read_compressed(file, row, counts, points)
        case _:
            raise ValueError(f"its DATA is {encoding}, not ascii, binary or binary_compressed")
    columns = {name: values for name, values in columns.items() if " " not in name}
    return _unpack_colours(columns)


def _read_compressed(file: BinaryIO, row: np.dtype, counts: list[int], points: int) -> Columns:
    """Here the fields follow one another, each for all points."""
    packed, unpacked = struct.unpack("<II", file.read(8)) if bytes_left(file) >= 8 else (1, 0)
    if bytes_left(file) < packed:
        raise ValueError("it is cut short")
    check_count(points, unpacked // row.itemsize)
    data = lzf.decompress(file.read(packed), unpacked) if unpacked <= _MOST_EXPANSION * packed else None
    if data is None or len(data) != points * row.itemsize:
        raise ValueError("its compressed data is damaged")
    columns: Columns = {}
    names, offset = list(row.names or ()), 0
    for count in counts:
        own, names = names[:count], names[count:]
        block = np.frombuffer(data, row[own[0]], points * count, offset).reshape(points, count)
        columns |= dict(zip(own, block.T, strict=True))
        offset += block.nbytes
    return columns


@np.errstate(invalid="ignore")
def _unpack_colours(columns: Columns) -> Columns:
    """`rgb` holds three bytes in the bits of one number, be it a float or an integer."""
    for name in {"rgb", "rgba"} & columns.keys():
        packed = columns.pop(name)
        # PCL writes it as a whole number in text, whatever the type.
        is_whole = packed.dtype.kind != "f" or bool(((packed % 1 == 0) & (abs(packed) < 2**32)).all())
        bits = packed.astype(np.int64) if is_whole else packed.astype("<f4").view("<u4")
        shifts = dict(zip(COLOURS, (16, 8, 0), strict=True)) | ({"alpha": 24} if name == "rgba" else {})
        columns |= {colour: (bits >> shift).astype(np.uint8) for colour, shift in shifts.items()}
    return columns
