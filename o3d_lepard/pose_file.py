"""A pose as four lines of four numbers, which CloudCompare and `numpy.loadtxt` read."""

from pathlib import Path

import numpy as np

from o3d_lepard.atomic import replacing
from o3d_lepard.errors import InputError
from o3d_lepard.files.text import read_table
from o3d_lepard.poses import checked_pose


def read_pose(path: Path) -> np.ndarray:
    try:
        return checked_pose(read_table(path).values)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the pose {path}: {error}") from error


def write_pose(pose: np.ndarray, path: Path) -> None:
    """Without exponents, and with all the digits that map coordinates need."""
    rows = (" ".join(np.format_float_positional(value, trim="0") for value in row) for row in pose)
    with replacing(path) as draft:
        draft.write_text("".join(f"{row}\n" for row in rows))
