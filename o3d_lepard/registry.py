"""Finds matchers and estimators by name, among the entry points of all installed packages."""

import os
from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoints, distribution, entry_points
from pathlib import Path
from typing import Literal

from o3d_lepard.errors import InputError, ModelError, PluginError

type Kind = Literal["matcher", "estimator"]


def names(kind: Kind) -> list[str]:
    return sorted(_everyones(kind).names)


def resolve(kind: Kind, choice: object) -> Path | Callable:
    """A name, a path or a function, as a model file or a function. Only the chosen plugin is imported."""
    if callable(choice):
        return choice
    if not isinstance(choice, str | os.PathLike):
        raise InputError(f"{kind} must be one of {', '.join(names(kind))}, a model's path or a function")
    # Ours come first, so that no other package can replace or break them.
    if isinstance(choice, str) and (
        found := _own(kind).select(name=choice) or _everyones(kind).select(name=choice)
    ):
        return _load(kind, choice, found)
    if not Path(choice).is_file():
        raise ModelError(f"there is no model file {choice}, and the {kind}s are {', '.join(names(kind))}")
    return Path(choice).absolute()


def resolve_lepard(choice: object, shipped: Path, job: str) -> Path:
    """For a job that no other matcher can do."""
    if choice == "lepard":
        return shipped
    if not (isinstance(choice, str | os.PathLike) and Path(choice).is_file()):
        raise ModelError(f'for {job}, matcher must be "lepard" or a model file, and {choice} is neither')
    return Path(choice).absolute()


def _load(kind: Kind, name: str, found: EntryPoints) -> Path | Callable:
    entry, *rivals = found
    if rivals:
        raise PluginError(f"the {kind} {name} is registered as both {entry.value} and {rivals[0].value}")
    try:
        loaded = entry.load()
    except Exception as error:  # importing another package can raise anything
        raise PluginError(f"cannot load the {kind} {name} from {entry.value}: {error!r}") from error
    if not (callable(loaded) or isinstance(loaded, Path)):
        raise PluginError(f"the {kind} {name} is {entry.value}, which is neither a function nor a Path")
    return loaded


@cache
def _own(kind: Kind) -> EntryPoints:
    return distribution("o3d-lepard").entry_points.select(group=f"o3d_lepard.{kind}s")


def _everyones(kind: Kind) -> EntryPoints:
    return entry_points(group=f"o3d_lepard.{kind}s")
