"""Many scan files as one cloud."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from o3d_lepard.atomic import replacing
from o3d_lepard.files import moved_scan, ply, read_scan, write_scan
from o3d_lepard.files.columns import (
    COLOURS,
    POSITIONS,
    Columns,
    Scan,
    colours_up_to,
    full_colour,
    with_byte_colours,
)
from o3d_lepard.points import finite_rows


def write_merged(posed: Mapping[int, tuple[Path, np.ndarray]], still: Path, path: Path) -> None:
    """All finite points with all attributes, 0 where a scan lacks one, and each one's number as `scan_index`.

    A PLY file is written scan by scan. The coordinate system is that of the scan that stayed `still`.
    """
    is_ply, kinds, count, whites, formats = (
        path.suffix.lower() == ".ply",
        dict[str, np.dtype](),
        0,
        [255],
        set(),
    )

    def parts(white: int) -> Iterator[Scan]:
        for index, (file, pose) in posed.items():
            scan = moved_scan(read_scan(file), pose)
            rows, columns = finite_rows(scan.points), with_byte_colours(scan) if is_ply else scan.columns
            if scan.has(COLOURS) and not is_ply:
                whites.append(full_colour(columns))
                columns = columns | colours_up_to(white, columns)
            own = {name: values[rows] for name, values in columns.items()}
            yield scan._replace(columns=own | {"scan_index": np.full(len(rows), index, np.uint16)})

    for part in parts(255):
        kinds |= {name: np.result_type(kinds.get(name, own.dtype), own) for name, own in part.columns.items()}
        count += len(part.columns["x"])
        formats.add(part.las_header and part.las_header.point_format.dtype())
    if max(whites) > 255:
        kinds |= dict.fromkeys(COLOURS, np.dtype(np.uint16))
    filled = (_filled(part.columns, kinds) for part in parts(max(whites)))
    if is_ply:
        with replacing(path) as draft:
            ply.write_parts(filled, count, draft)
        return
    tables, first = list(filled), read_scan(still)
    columns = {name: np.concatenate([table.pop(name) for table in tables]) for name in kinds}
    header = first.las_header if len(formats) == 1 else None
    if header is not None:
        columns["point_source_id"] = (
            columns["point_source_id"] if columns["point_source_id"].any() else columns["scan_index"]
        )
    write_scan(Scan(columns, None, header, first.coordinate_system), path)


def _filled(columns: Columns, kinds: Mapping[str, np.dtype]) -> Columns:
    missing = np.zeros(len(columns[POSITIONS[0]]))
    return {name: columns.get(name, missing).astype(kind) for name, kind in kinds.items()}
