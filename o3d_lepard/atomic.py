"""Outputs are written whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from o3d_lepard.errors import InputError


def check_output(path: Path, *inputs: Path) -> None:
    """Refuses, before any long work, an output that has no place or would replace an input."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise InputError(f"cannot write {path}: it is also an input")


def check_outputs(paths: list[Path], inputs: list[Path]) -> None:
    for index, path in enumerate(paths):
        check_output(path, *inputs)
        if path.resolve() in map(Path.resolve, paths[:index]):
            raise InputError(f"cannot write {path}: two outputs have that name")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft's path; the draft becomes `path` if the block ends without an error."""
    check_output(path)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)
