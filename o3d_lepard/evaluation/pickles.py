"""Pickles and `.pth` files, for their arrays. Nothing else in them is ever loaded."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np

from o3d_lepard.errors import InputError

_NUMPY = {"ndarray", "dtype", "_reconstruct", "scalar", "_frombuffer"}
_NUMPY_MODULES = {
    "numpy",
    *(f"numpy.{core}.{name}" for core in ("core", "_core") for name in ("multiarray", "numeric")),
}
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Int": "<i4", "Bool": "?"}


def _tensor(storage: np.ndarray, offset: int, shape: tuple, strides: tuple, *_: object) -> np.ndarray:
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, [step * size for step in strides])


_STAND_INS = {
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # how old pickles spell bytes
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    **{("torch", f"{name}Storage"): kind for name, kind in _STORAGES.items()},
}


class _ArraysOnly(pickle.Unpickler):
    """Tensors come out as arrays, whose `storages` have yet to be filled."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, np.ndarray] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _STAND_INS:
            return _STAND_INS[module, name]
        if module not in _NUMPY_MODULES or name not in _NUMPY:
            raise pickle.UnpicklingError(
                f"it holds {module}.{name}, and only arrays and plain values are read"
            )
        return super().find_class(module.replace(".core", "._core"), name)

    def persistent_load(self, description: Any) -> np.ndarray:
        _, kind, key, _, count, _ = description
        if kind not in _STORAGES.values():
            raise pickle.UnpicklingError("it holds tensors of an unknown type")
        return self.storages.setdefault(key, np.zeros(count, kind))


def read_arrays(path: Path) -> Any:
    """What `pickle.dump` or `torch.save` wrote. Tensors are read only from files that are not zipped."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                return _ArraysOnly(archive.open(name)).load()
        with path.open("rb") as file:
            first = _ArraysOnly(file).load()
            return _rest_of_torch_file(file) if isinstance(first, int) and first == _TORCH_MAGIC else first
    except Exception as error:  # a damaged pickle may raise anything
        raise InputError(f"cannot read {path}: {error}") from error


def _rest_of_torch_file(file: IO[bytes]) -> Any:
    """torch's older format, which Lepard's authors used and torch no longer loads safely."""
    readers = [_ArraysOnly(file) for _ in range(4)]
    _version, _sizes, value, keys = (reader.load() for reader in readers)
    for key in keys:
        storage = readers[2].storages[key]
        file.seek(8, 1)  # its length again
        storage[:] = np.frombuffer(file.read(storage.nbytes), storage.dtype, len(storage))
    return value
