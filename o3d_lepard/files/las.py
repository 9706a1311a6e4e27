"""LAS and LAZ, through laspy."""

import struct
from copy import deepcopy
from pathlib import Path

import laspy
import lazrs
import numpy as np

from o3d_lepard.files.columns import (
    COLOURS,
    POSITIONS,
    Columns,
    Scan,
    check_count,
    colours_up_to,
    unstacked,
    usual_name,
)

_CHUNK = 1_000_000  # a compressed file that promises too much fails at its end, before memory is taken
_MOST_PADDING = 20  # in points
_MOST_STEPS = 2**31 - 2  # from the offset
_PROJECTION, _WKT = "LASF_Projection", 2112
_SPATIAL_INDEX = "copc"  # void once the points have moved


def read(path: Path) -> Scan:
    try:
        with laspy.open(path) as reader:
            header = reader.header
            room = (path.stat().st_size - header.offset_to_point_data) // header.point_format.size
            check_count(header.point_count, header.point_count if header.are_points_compressed else room)
            has_trailer = (
                header.are_points_compressed
                or header.number_of_evlrs
                or header.start_of_waveform_data_packet_record
            )
            if room > header.point_count + _MOST_PADDING and not has_trailer:
                raise ValueError(f"its header promises {header.point_count:,} points, and it holds {room:,}")
            chunks = [_columns(points) for points in reader.chunk_iterator(_CHUNK)]
    except (laspy.LaspyException, lazrs.LazrsError, struct.error) as error:
        raise ValueError(f"it is cut short or damaged ({error})") from error
    columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    check_count(header.point_count, len(columns["x"]))
    system = [record for record in (*header.vlrs, *(header.evlrs or ())) if record.user_id == _PROJECTION]
    return Scan(columns, las_header=header, coordinate_system=system)


def write(scan: Scan, path: Path) -> None:
    points = scan.points
    has_wkt = any(record.record_id == _WKT for record in scan.coordinate_system)
    header, columns = (
        (deepcopy(scan.las_header), scan.columns) if scan.las_header else _adapted(scan, has_wkt)
    )
    for records in filter(None, (header.vlrs, header.evlrs)):
        records[:] = [record for record in records if record.user_id not in (_PROJECTION, _SPATIAL_INDEX)]
    if has_wkt and header.version.minor < 4:
        header.version = laspy.header.Version(1, 4)
    header.vlrs.extend(scan.coordinate_system)
    header.global_encoding.wkt = has_wkt or (header.point_format.id > 5 and not scan.coordinate_system)
    header.offsets = np.round((points.min(0) + points.max(0)) / 2)
    finest = 10 ** np.ceil(np.log10(max(np.abs(points - header.offsets).max(), 1e-3) / _MOST_STEPS))
    # A turn mixes the axes, so each needs the finest of the three steps.
    header.scales = np.full(3, max(finest, header.scales.min() if scan.las_header else 0))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(points), header=header))
    las.x, las.y, las.z = points.T
    for dimension in list(header.point_format.dimensions)[3:]:
        if values := [columns[name] for name in _column_names(dimension) if name in columns]:
            las[dimension.name] = np.stack(values, 1) if len(values) > 1 else values[0]
    las.write(path)


def _columns(points: laspy.ScaleAwarePointRecord) -> Columns:
    columns = {axis: np.array(points[axis]) for axis in POSITIONS}
    for dimension in list(points.point_format.dimensions)[3:]:
        values = np.array(points[dimension.name]).reshape(len(points), -1)
        columns |= unstacked(values, _column_names(dimension))
    return columns


def _column_names(dimension: laspy.DimensionInfo) -> list[str]:
    name = usual_name(dimension.name) if dimension.name.lower().startswith("n") else dimension.name
    return [name] if dimension.num_elements == 1 else [f"{name}_{k}" for k in range(dimension.num_elements)]


def _adapted(scan: Scan, has_wkt: bool) -> tuple[laspy.LasHeader, Columns]:
    """A header for another format's columns. Those that fit no standard field become extra ones."""
    plain, coloured = (6, 7) if has_wkt or not scan.coordinate_system else (1, 3)  # GeoTIFF keys are older
    header = laspy.LasHeader(version="1.4", point_format=coloured if scan.has(COLOURS) else plain)
    fields, columns = {dimension.name: dimension for dimension in header.point_format.dimensions}, {}
    given = scan.columns | (colours_up_to(65535, scan.columns) if scan.has(COLOURS) else {})
    for name, values in given.items():
        if name not in POSITIONS and (name not in fields or not _fits(values, fields[name])):
            name = f"{name}_value" if name in fields else name
            header.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype.newbyteorder("=")))
        columns[name] = values.astype(fields[name].dtype or "u1") if name in fields else values
    return header, columns


def _fits(values: np.ndarray, field: laspy.DimensionInfo) -> bool:
    is_whole = field.kind == laspy.DimensionKind.FloatingPoint or np.array_equal(values, np.round(values))
    return bool(is_whole and field.min <= values.min() and values.max() <= field.max)
