"""E57, through libE57Format. pye57's own reader takes a pose's fields by position, and colours as bytes."""

from pathlib import Path
from typing import Any

import numpy as np
from pye57 import libe57
from scipy.spatial.transform import Rotation

from o3d_lepard.files.columns import (
    COLOURS,
    NORMALS,
    POSITIONS,
    Columns,
    Scan,
    check_count,
    narrowed,
    stacked,
    unstacked,
)

_SPHERICAL = "sphericalRange", "sphericalAzimuth", "sphericalElevation"
_INVALID = "cartesianInvalidState", "sphericalInvalidState"
_NAMES = {
    **{f"cartesian{axis.upper()}": axis for axis in POSITIONS},
    **{f"nor:normal{axis.upper()}": f"n{axis}" for axis in POSITIONS},
    **{f"color{colour.title()}": colour for colour in COLOURS},
}
_NUMBERS = libe57.E57_FLOAT, libe57.E57_INTEGER, libe57.E57_SCALED_INTEGER
_MOST_POINTS_PER_BYTE = 2


def read(path: Path, number: int | None = None) -> Scan:
    """One scan, counted from 1, or all of them with their numbers as `scan`. Each is moved by its pose."""
    try:
        file = libe57.ImageFile(str(path), "r")
        try:
            scans = [file.root()["data3D"][index] for index in range(len(file.root()["data3D"]))]
            if number is not None and not 1 <= number <= len(scans):
                raise ValueError(f"it has no scan {number}: its scans are numbered from 1 to {len(scans)}")
            chosen = {own: scan for own, scan in enumerate(scans, 1) if number in (None, own)}
            sizes = {own: scan["points"].childCount() for own, scan in chosen.items()}
            check_count(sum(sizes.values()), _MOST_POINTS_PER_BYTE * path.stat().st_size)
            parts = {own: _placed(_fields(file, scan), scan) for own, scan in chosen.items() if sizes[own]}
        finally:
            file.close()
    except libe57.E57Exception as error:
        raise ValueError(f"it is cut short or damaged ({str(error).splitlines()[0]})") from error
    if len(parts) > 1:
        parts = {own: part | {"scan": np.full(len(part["x"]), own)} for own, part in parts.items()}
    columns = {}
    for name in dict.fromkeys(name for part in parts.values() for name in part):
        values = np.concatenate([part.get(name, np.zeros(len(part["x"]))) for part in parts.values()])
        columns[name] = values if name in POSITIONS else narrowed(values, "u1", "u2", "i4", "f4")
    check_count(len(columns["x"]), len(columns["x"]))
    return Scan(columns)


def _fields(file: Any, scan: Any) -> Columns:
    points, buffers, columns = scan["points"], libe57.VectorSourceDestBuffer(), {}
    prototype, count = libe57.StructureNode(points.prototype()), points.childCount()
    for field in map(prototype.get, range(prototype.childCount())):
        if field.type() in _NUMBERS:
            values = columns[_NAMES.get(name := field.elementName(), name)] = np.empty(count)
            buffers.append(libe57.SourceDestBuffer(file, name, values, count, True, True))
    reader = points.reader(buffers)
    try:
        check_count(count, reader.read())
    finally:
        reader.close()
    return columns


def _placed(columns: Columns, scan: Any) -> Columns:
    """The valid points, in the file's common frame."""
    for name in columns.keys() & _INVALID:
        valid = columns.pop(name) == 0
        columns = {other: values[valid] for other, values in columns.items()}
    if columns.keys() >= set(_SPHERICAL):
        reach, pan, tilt = map(columns.pop, _SPHERICAL)
        flat = reach * np.cos(tilt)
        columns = {"x": flat * np.cos(pan), "y": flat * np.sin(pan), "z": reach * np.sin(tilt)} | columns
    quaternion, shift = [0, 0, 0, 1], [0, 0, 0]
    if scan.isDefined("pose") and scan["pose"].isDefined("rotation"):
        quaternion = [scan["pose"]["rotation"][part].value() for part in "xyzw"]
    if scan.isDefined("pose") and scan["pose"].isDefined("translation"):
        shift = [scan["pose"]["translation"][axis].value() for axis in POSITIONS]
    turn = Rotation.from_quat(quaternion).as_matrix().T
    if columns.keys() >= set(NORMALS):
        columns |= unstacked(stacked(columns, NORMALS) @ turn, NORMALS)
    return columns | unstacked(stacked(columns, POSITIONS) @ turn + shift, POSITIONS)
