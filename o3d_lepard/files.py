"""Reading and writing clouds. Open3D parses; but it fills a cut file's tail with junk, so we check."""

import os
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import open3d as o3d

from o3d_lepard.atomic import check_output, replacing
from o3d_lepard.errors import CloudError, InputError
from o3d_lepard.poses import move

_PLY_BYTES = {
    **dict.fromkeys(["char", "uchar", "int8", "uint8"], 1),
    **dict.fromkeys(["short", "ushort", "int16", "uint16"], 2),
    **dict.fromkeys(["int", "uint", "float", "int32", "uint32", "float32"], 4),
    **dict.fromkeys(["double", "float64"], 8),
}
_MOST_HEADER_LINES = 10_000

type Header = list[list[str]]


def read_cloud(path: str | os.PathLike[str]) -> o3d.geometry.PointCloud:
    """A PLY, PCD or NumPy (.npy) file as an Open3D cloud. Raises `CloudError` if it cannot be read whole."""
    return read_with_attributes(Path(path)).to_legacy()


def read_with_attributes(path: Path) -> o3d.t.geometry.PointCloud:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise CloudError(f"{path} is a folder" if path.is_dir() else f"there is no file {path}")
    if suffix not in (".ply", ".pcd", ".npy"):
        raise CloudError(f"cannot read {path}: only .ply, .pcd and .npy files are supported")
    try:
        if suffix == ".npy":
            return o3d.t.geometry.PointCloud(o3d.core.Tensor(as_points(np.load(path, allow_pickle=False))))
        with path.open("rb") as file:
            (_check_ply if suffix == ".ply" else _check_pcd)(file)
        with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):  # it warns on stdout
            cloud = o3d.t.io.read_point_cloud(path)
    except (ValueError, OSError, EOFError, RuntimeError) as error:
        raise CloudError(f"cannot read {path}: {error}") from error
    except LookupError as error:
        raise CloudError(f"cannot read {path}: its header is damaged") from error
    if cloud.is_empty():
        raise CloudError(
            f"cannot read {path}: it is cut short, damaged, or in a layout that Open3D cannot read"
        )
    return cloud


def as_points(values: object) -> np.ndarray:
    """A float64 N x 3 copy."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise CloudError("expected N x 3 coordinates, got rows of different lengths") from error
    if array.dtype.kind not in "fiu":
        given = f"an array of {array.dtype}" if array.ndim else type(values).__name__
        raise CloudError(f"expected an Open3D cloud or mesh, a path or N x 3 numbers, got {given}")
    if array.size and (array.ndim != 2 or array.shape[1] != 3):
        raise CloudError(f"expected N x 3 coordinates, got shape {array.shape}")
    return np.array(array, np.float64, order="C").reshape(-1, 3)


def check_cloud_output(path: Path, *inputs: Path) -> None:
    if path.suffix.lower() != ".ply":
        raise InputError(f"cannot write {path}: the aligned cloud is written as .ply")
    check_output(path, *inputs)


def write_moved(cloud: o3d.t.geometry.PointCloud, pose: np.ndarray, path: Path) -> None:
    """As binary PLY with all attributes, in double precision, which map coordinates need."""
    moved = cloud.clone()
    moved.point.positions = o3d.core.Tensor(move(cloud.point.positions.numpy(), pose))
    if "normals" in cloud.point:
        normals = cloud.point.normals.numpy()
        moved.point.normals = o3d.core.Tensor((normals @ pose[:3, :3].T).astype(normals.dtype))
    with replacing(path) as draft:
        if not o3d.t.io.write_point_cloud(draft, moved):
            raise InputError(f"cannot write {path}")


def _read_header(file: BinaryIO, last_word: str) -> Header:
    header = []
    for line in islice(iter(lambda: file.readline(4096), b""), _MOST_HEADER_LINES):
        if words := line.decode("latin-1").split():
            header.append(words)
            if words[0] == last_word:
                return header
    raise ValueError(f"it has no header that ends in {last_word}")


def _check_ply(file: BinaryIO) -> None:
    header = _read_header(file, "end_header")
    elements = [index for index, words in enumerate(header) if words[0] in ("element", "end_header")]
    first, properties = header[elements[0]], header[elements[0] : elements[1]]
    if first[1] != "vertex":
        raise ValueError(f"its first element is {first[1]}, not vertex")
    types = {words[-1]: words[1] for words in properties if words[0] == "property"}
    if not {"x", "y", "z"} <= types.keys():
        raise ValueError("its vertices have no x, y and z")
    if ["format", "ascii"] in [words[:2] for words in header]:
        _check_text_rows(file, int(first[2]), len(types))
    else:
        remaining = os.fstat(file.fileno()).st_size - file.tell()
        _check_count(int(first[2]), remaining // sum(_PLY_BYTES[kind] for kind in types.values()))


def _check_pcd(file: BinaryIO) -> None:
    fields = {words[0]: words[1:] for words in _read_header(file, "DATA")}
    if fields["DATA"] == ["ascii"]:  # a cut binary file reads as empty
        _check_text_rows(file, int(fields["POINTS"][0]), len(fields["FIELDS"]))


def _check_text_rows(file: BinaryIO, promised: int, columns: int) -> None:
    rows = list(islice((line for line in file if line.strip()), promised))
    _check_count(promised, len(rows))
    if np.loadtxt(rows, ndmin=2).shape[1] < columns:
        raise ValueError(f"its rows lack some of the {columns} columns that its header names")


def _check_count(promised: int, held: int) -> None:
    if promised <= 0:
        raise ValueError("it holds no points")
    if held < promised:
        raise ValueError(f"it is cut short: its header promises {promised:,} points, and it holds {held:,}")
