"""Predator's pickles and its `.pth` scans, which hold NumPy arrays. Nothing else in them is ever loaded."""

import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

from o3d_lepard.errors import InputError

_NUMPY = {"ndarray", "dtype", "_reconstruct", "scalar", "_frombuffer"}
_NUMPY_MODULES = {
    "numpy",
    *(f"numpy.{core}.{name}" for core in ("core", "_core") for name in ("multiarray", "numeric")),
}
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how old pickles spell bytes
            return lambda text, _: text.encode("latin-1")
        if module not in _NUMPY_MODULES or name not in _NUMPY:
            raise pickle.UnpicklingError(
                f"it holds {module}.{name}, and only arrays and plain values are read"
            )
        return super().find_class(module.replace(".core", "._core"), name)


def read_arrays(path: Path) -> Any:
    """What `pickle.dump` or `torch.save` wrote."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                return _next_value(archive.open(name))
        with path.open("rb") as file:
            first = _next_value(file)
            # torch's older files begin with a mark, a version and the machine's sizes.
            return (
                [_next_value(file) for _ in range(3)][-1]
                if isinstance(first, int) and first == _TORCH_MAGIC
                else first
            )
    except Exception as error:  # a damaged pickle may raise anything
        raise InputError(f"cannot read {path}: {error}") from error


def _next_value(file: IO[bytes]) -> Any:
    return _ArraysOnly(file, encoding="latin-1").load()
