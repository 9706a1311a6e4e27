"""NumPy's arrays: N x 3, with more columns, as an image of points, or with named fields."""

from pathlib import Path

import numpy as np

from o3d_lepard.files.columns import POSITIONS, Scan, check_count, unstacked, usual_name
from o3d_lepard.files.naming import name_attributes

_MOST_COLUMNS = 16


def read(path: Path) -> Scan:
    try:
        array = np.lib.format.open_memmap(path, "r")  # it reads only the header, and never a pickle
    except ValueError as error:
        raise ValueError(f"it is cut short, or is no plain array of numbers ({error})") from error
    if names := array.dtype.names:
        check_count(array.size, array.size)
        plain = (name for name in names if array.dtype[name].kind in "fiu")
        return Scan({usual_name(name): np.array(array[name]).ravel() for name in plain})
    rows = int(np.prod(array.shape[:-1]))
    if array.dtype.kind not in "fiu" or array.ndim < 2 or not 3 <= array.shape[-1] <= _MOST_COLUMNS:
        raise ValueError(
            f"expected a row of x, y and z for each point, got {array.dtype} of shape {array.shape}"
        )
    check_count(rows, rows)
    table = np.array(array).reshape(rows, -1)
    return Scan(unstacked(table, [*POSITIONS, *name_attributes(table[:, 3:], 3)]))
