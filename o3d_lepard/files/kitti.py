"""LiDAR sweeps as bare float32 rows: KITTI's x, y, z and intensity, or nuScenes' with the ring as well."""

from pathlib import Path

import numpy as np

from o3d_lepard.files.columns import POSITIONS, Scan, check_count, unstacked

_NAMES = (*POSITIONS, "intensity", "ring")


def read(path: Path) -> Scan:
    size = path.stat().st_size
    widths = [width for width in (4, 5) if size % (4 * width) == 0]
    if not widths:
        raise ValueError(f"it is cut short, or is no KITTI sweep: {size:,} bytes make no rows of 4 floats")
    check_count(size // 16 or 1, size)
    values = np.fromfile(path, "<f4")
    # No header tells the width. With a wrong one, coordinates land among the intensities.
    tables = [table for width in widths if _is_sweep(table := values.reshape(-1, width))]
    if not tables:
        raise ValueError("it is no KITTI sweep: its rows are not float32 x, y, z and an intensity")
    table = min(tables, key=lambda own: own[:, 3].std() / (own[:, :3].std() or 1))
    return Scan(unstacked(table, _NAMES[: table.shape[1]]))


def _is_sweep(table: np.ndarray) -> bool:
    table = table[np.isfinite(table).all(1)]
    sizes, rest = np.abs(table[:, :3]), table[:, 3:]
    # Doubles, read as floats, are of every magnitude.
    return bool(
        len(table)
        and sizes.max() < 1e8
        and np.mean((sizes > 0) & (sizes < 1e-20)) < 0.01
        and 0 <= rest.min() <= rest.max() <= 65535
        and np.array_equal(rest[:, 1:], rest[:, 1:].round())
    )
