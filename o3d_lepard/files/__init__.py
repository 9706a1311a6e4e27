"""Reading and writing clouds.

Open3D's readers fill a cut or odd file with junk, without a word, so the formats are parsed here.
"""

import os
from pathlib import Path

import numpy as np
import open3d as o3d

from o3d_lepard.atomic import check_output, replacing
from o3d_lepard.errors import CloudError, InputError
from o3d_lepard.files.columns import COLOURS, NORMALS, POSITIONS, Columns, stacked
from o3d_lepard.files.pcd import read_pcd
from o3d_lepard.files.ply import read_ply, write_ply
from o3d_lepard.points import as_points
from o3d_lepard.poses import move

_READERS = {
    ".ply": read_ply,
    ".pcd": read_pcd,
    ".npy": lambda file: dict(zip(POSITIONS, as_points(np.load(file, allow_pickle=False)).T, strict=True)),
}
SUFFIXES = tuple(_READERS)


def read_cloud(path: str | os.PathLike[str]) -> o3d.geometry.PointCloud:
    """A PLY, PCD or NumPy (.npy) file as an Open3D cloud. Raises `CloudError` if it cannot be read whole."""
    columns = read_columns(Path(path))
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(stacked(columns, POSITIONS)))
    if columns.keys() >= set(NORMALS):
        cloud.normals = o3d.utility.Vector3dVector(stacked(columns, NORMALS))
    if columns.keys() >= set(COLOURS):
        colours = stacked(columns, COLOURS)
        # Writers choose the range freely, whatever the type.
        in_bytes = columns["red"].dtype.kind != "f" or colours.max() > 1
        cloud.colors = o3d.utility.Vector3dVector(
            colours / (65535 if colours.max() > 255 else 255 if in_bytes else 1)
        )
    return cloud


def read_columns(path: Path) -> Columns:
    """Every attribute of every point, in the file's own types."""
    if not path.is_file():
        raise CloudError(f"{path} is a folder" if path.is_dir() else f"there is no file {path}")
    if (suffix := path.suffix.lower()) not in _READERS:
        raise CloudError(f"cannot read {path}: only .ply, .pcd and .npy files are supported")
    try:
        if not path.stat().st_size:
            raise ValueError("it is empty")
        with path.open("rb") as file:
            columns = _READERS[suffix](file)
        if not columns.keys() >= set(POSITIONS):
            raise ValueError("its points have no x, y and z")
    except (ValueError, OSError, EOFError) as error:
        raise CloudError(f"cannot read {path}: {error}") from error
    except (LookupError, TypeError) as error:
        raise CloudError(f"cannot read {path}: its header is damaged ({error})") from error
    return columns


def check_cloud_output(path: Path, *inputs: Path) -> None:
    if path.suffix.lower() != ".ply":
        raise InputError(f"cannot write {path}: the aligned cloud is written as .ply")
    check_output(path, *inputs)


def write_moved(columns: Columns, pose: np.ndarray, path: Path) -> None:
    """As binary PLY with all attributes. Positions get double precision, which map coordinates need."""
    with np.errstate(invalid="ignore", over="ignore"):
        moved = dict(zip(POSITIONS, move(stacked(columns, POSITIONS), pose).T, strict=True))
        if columns.keys() >= set(NORMALS):
            normals = (stacked(columns, NORMALS) @ pose[:3, :3].T).astype(np.result_type(columns["nx"], "f4"))
            moved |= dict(zip(NORMALS, normals.T, strict=True))
    with replacing(path) as draft, draft.open("wb") as file:
        write_ply(columns | moved, file)
