"""Folders of scans with known poses, in the 3DMatch layout or listed in `pairs.json`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from o3d_lepard.errors import InputError
from o3d_lepard.files import SUFFIXES
from o3d_lepard.poses import checked_pose


class KnownPair(NamedTuple):
    source: Path
    target: Path
    truth: np.ndarray  # source into target
    information: np.ndarray | None = None  # 6 x 6, for the 3DMatch benchmark's test


def find_sets(folder: Path) -> dict[str, list[KnownPair]]:
    """The folder's pairs by the name of their set. All their files exist."""
    if (folder / "pairs.json").is_file():
        sets = {folder.resolve().name: _listed_pairs(folder / "pairs.json")}
    else:
        sets = {}
        for log in sorted(folder.glob("benchmarks/*/*/gt.log")):
            scans = folder / "fragments" / log.parent.name
            sets.setdefault(log.parent.parent.name, []).extend(_benchmark_pairs(log, scans))
    if not sets:
        raise InputError(f"{folder} has neither pairs.json nor benchmarks/SET/SCENE/gt.log")
    for name, pairs in sets.items():
        if not pairs:
            raise InputError(f"the set {name} in {folder} has no pairs")
        for path in sorted({path for pair in pairs for path in pair[:2]}):
            if not path.is_file():
                raise InputError(f"the set {name} needs {path}, which is missing")
    return sets


def _listed_pairs(listing: Path) -> list[KnownPair]:
    def scan(name: object) -> Path:
        options = [listing.parent / f"{name}{suffix}" for suffix in (*SUFFIXES, "")]
        return next((path for path in options if path.is_file()), options[0])

    place, pairs = "", []
    try:
        for number, entry in enumerate(json.loads(listing.read_bytes()), 1):
            place = f", entry {number}"
            pairs.append(
                KnownPair(scan(entry["source"]), scan(entry["target"]), checked_pose(entry["transform"]))
            )
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{listing}{place}: expected a list of objects with source, target and transform"
        ) from error
    except ValueError as error:
        raise InputError(f"cannot read {listing}{place}: {error}") from error
    return pairs


def _benchmark_pairs(log: Path, scans: Path) -> Iterator[KnownPair]:
    """As in the benchmark, consecutive fragments do not count."""
    information = _records(log.with_suffix(".info"), 6)
    for (target, source), truth in _records(log, 4).items():
        if source > target + 1:
            if (target, source) not in information:
                raise InputError(f"{log.with_suffix('.info')} has no record for the pair {target} {source}")
            paths = (scans / f"cloud_bin_{index}.ply" for index in (source, target))
            yield KnownPair(next(paths), next(paths), truth, information[target, source])


def _records(path: Path, size: int) -> dict[tuple[int, int], np.ndarray]:
    try:
        numbers = np.array(path.read_text("utf-8-sig").split(), float)
        if len(numbers) % (3 + size**2):
            raise ValueError(f"each record must be three numbers and a {size} x {size} matrix")
        records = {
            (int(r[0]), int(r[1])): r[3:].reshape(size, size) for r in numbers.reshape(-1, 3 + size**2)
        }
        return {pair: checked_pose(matrix) if size == 4 else matrix for pair, matrix in records.items()}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
