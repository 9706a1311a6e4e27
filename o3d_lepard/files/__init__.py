"""Reading and writing clouds.

Open3D's readers fill a cut or odd file with junk, without a word, so none of them is used.
"""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from o3d_lepard.atomic import check_output, replacing
from o3d_lepard.errors import CloudError, InputError
from o3d_lepard.files.columns import NORMALS, POSITIONS, Scan, stacked
from o3d_lepard.poses import move

_MOST_BYTES = 32 << 30
# The module for each suffix. It is imported on demand, since some of their libraries are slow to load.
_FORMATS = {
    ".ply": "ply",
    ".pcd": "pcd",
    ".e57": "e57",
    ".bin": "kitti",
    ".npy": "npy",
    **dict.fromkeys((".las", ".laz"), "las"),
    **dict.fromkeys((".obj", ".stl", ".off", ".glb", ".gltf"), "meshes"),
    **dict.fromkeys((".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc", ".txt", ".csv", ".tsv"), "text"),
}
SUFFIXES = tuple(_FORMATS)
_WRITTEN = ".ply", ".pcd", ".las", ".laz", ".xyz", ".asc", ".txt", ".csv"


def read_scan(given: Path) -> Scan:
    """Every attribute of every point, in the file's own types."""
    path, number = split_scan_number(given)
    if not path.is_file():
        raise CloudError(f"{path} is a folder" if path.is_dir() else f"there is no file {path}")
    if path.suffix.lower() not in _FORMATS:
        raise CloudError(f"cannot read {path}: the supported files are {' '.join(SUFFIXES)}")
    try:
        if not 0 < (size := path.stat().st_size) <= _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 30} GiB" if size else "it is empty")
        scan = _format(path, "read")(path) if number is None else _format(path, "read")(path, number)
        if not scan.has(POSITIONS):
            raise ValueError("its points have no x, y and z")
    except (ValueError, OSError, EOFError) as error:
        raise CloudError(f"cannot read {path}: {error}") from error
    except (LookupError, TypeError) as error:
        raise CloudError(f"cannot read {path}: its header is damaged ({error})") from error
    return scan


def split_scan_number(path: Path) -> tuple[Path, int | None]:
    """`site.e57#2` names the second scan in site.e57."""
    name, _, number = path.name.rpartition("#")
    if name.lower().endswith(".e57") and number.isdecimal():
        return path.with_name(name), int(number)
    return path, None


def check_cloud_output(path: Path, scan: Scan) -> None:
    if scan.triangles is not None and path.suffix.lower() != ".ply":
        raise InputError(f"cannot write {path}: a mesh is written as .ply, which keeps its faces")
    if path.suffix.lower() not in _WRITTEN:
        raise InputError(f"cannot write {path}: a cloud is written as {' '.join(_WRITTEN)}")
    if _FORMATS[path.suffix.lower()] == "las" and scan.columns and not np.isfinite(scan.points).all():
        raise InputError(f"cannot write {path}: LAS cannot hold the source's NaN rows; write .ply or .pcd")
    check_output(path)


def moved_scan(scan: Scan, pose: np.ndarray) -> Scan:
    with np.errstate(invalid="ignore", over="ignore"):
        normals = stacked(scan.columns, NORMALS) @ pose[:3, :3].T if scan.has(NORMALS) else None
        return placed_scan(scan, move(scan.points, pose), normals)


def placed_scan(scan: Scan, points: np.ndarray, normals: np.ndarray | None) -> Scan:
    """With new positions and normals, and all other attributes. Map coordinates need double precision."""
    moved = dict(zip(POSITIONS, points.T, strict=True))
    if normals is not None:
        moved |= dict(zip(NORMALS, normals.astype(np.result_type(scan.columns["nx"], "f4")).T, strict=True))
    return scan._replace(columns=moved | scan.columns | moved)


def write_scan(scan: Scan, path: Path) -> None:
    check_cloud_output(path, scan)
    try:
        with replacing(path) as draft:
            _format(path, "write")(scan, draft)
    except ValueError as error:
        raise InputError(f"cannot write {path}: {error}") from error


def _format(path: Path, action: str) -> Callable[..., Any]:
    return getattr(import_module(f"{__name__}.{_FORMATS[path.suffix.lower()]}"), action)
