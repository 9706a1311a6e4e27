"""Poses in text files. A single one is four lines of four numbers, as CloudCompare and NumPy have it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from o3d_lepard.atomic import replacing
from o3d_lepard.errors import InputError
from o3d_lepard.files.text import read_table
from o3d_lepard.poses import checked_pose, make_pose


def read_pose(path: Path) -> np.ndarray:
    try:
        return checked_pose(read_table(path).values)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the pose {path}: {error}") from error


def write_pose(pose: np.ndarray, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_text(_as_text(pose))


def write_trajectory(poses: Mapping[int, np.ndarray], scans: int, path: Path) -> None:
    """Redwood's .log, in which a record starts with its scan's index, twice, and the number of scans."""
    with replacing(path) as draft:
        draft.write_text(
            "".join(f"{index} {index} {scans}\n{_as_text(pose)}" for index, pose in poses.items())
        )


def _as_text(pose: np.ndarray) -> str:
    """Without exponents, and with all the digits that map coordinates need."""
    return "".join(
        " ".join(np.format_float_positional(value, trim="0") for value in row) + "\n" for row in pose
    )


def read_log(path: Path, size: int) -> dict[tuple[int, int], np.ndarray]:
    """Redwood's format: three whole numbers, of which the first two are the key, and then a square matrix."""
    try:
        numbers = np.array(path.read_text("utf-8-sig").split(), float)
        if len(numbers) % (3 + size**2):
            raise ValueError(f"each record must be three numbers and a {size} x {size} matrix")
        rows = numbers.reshape(-1, 3 + size**2)
        records = {(int(row[0]), int(row[1])): row[3:].reshape(size, size) for row in rows}
        return {key: checked_pose(matrix) if size == 4 else matrix for key, matrix in records.items()}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def read_rough_poses(path: Path, scans: int) -> list[np.ndarray | None]:
    """A .log, whose records name their scans, may leave some out."""
    poses = read_trajectory(path)
    if path.suffix.lower() == ".log" and poses.keys() <= set(range(scans)):
        return [poses.get(index) for index in range(scans)]
    return list(poses.values())


def read_trajectory(path: Path) -> dict[int, np.ndarray]:
    """By scan, in order: from a .log, or from rows of 12 or 16 numbers (KITTI), or of 8 (TUM)."""
    if path.suffix.lower() != ".log":
        return dict(enumerate(_read_pose_rows(path)))
    records = read_log(path, 4)
    # Redwood's own files number a record "4 4 5" or "3 4 5", and others repeat one of the numbers.
    firsts, seconds = ({key[column] for key in records} for column in (0, 1))
    poses = {key[len(seconds) == len(records)]: records[key] for key in sorted(records)}
    # Pairs in a chain look like the second kind, but for the missing record of scan 0.
    is_chain = len(firsts) > 1 and len(seconds) > 1 and firsts != seconds and 0 not in seconds
    if len(poses) < len(records) or is_chain:
        raise InputError(f"cannot read {path}: it lists poses between pairs, and not one for each scan")
    return poses


def _read_pose_rows(path: Path) -> np.ndarray:
    try:
        rows = read_table(path).values
        if rows.shape[1] == 8:  # a time, a shift and a quaternion
            return np.array([make_pose(Rotation.from_quat(row[4:]).as_matrix(), row[1:4]) for row in rows])
        if rows.shape[1] not in (12, 16):
            raise ValueError(f"a pose needs 8, 12 or 16 numbers in a row, and these have {rows.shape[1]}")
        return np.array([checked_pose(np.r_[row, 0, 0, 0, 1][:16].reshape(4, 4)) for row in rows])
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
