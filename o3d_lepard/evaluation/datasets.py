"""Folders of scans with known poses: listed in `pairs.json`, or in one of the papers' layouts."""

import json
from pathlib import Path

from o3d_lepard.errors import InputError
from o3d_lepard.evaluation.known_pairs import KnownPair
from o3d_lepard.evaluation.paper_layouts import LAYOUTS, Sets
from o3d_lepard.files import SUFFIXES, split_scan_number
from o3d_lepard.poses import checked_pose

TRAINING_SETS = "train", "val"


def find_sets(folder: Path) -> Sets:
    """The pairs to test on, by the name of their set. As in 3DMatch, consecutive ones do not count."""
    sets = require_sets(folder)
    return {
        name: [pair for pair in sets[name] if not pair.consecutive] or sets[name] for name in tested(sets)
    }


def tested(sets: Sets) -> list[str]:
    return [name for name in sets if name not in TRAINING_SETS] or list(sets)


def require_sets(folder: Path, descriptor: str | None = None) -> Sets:
    if sets := all_sets(folder, descriptor):
        return sets
    raise InputError(f"{folder} has neither pairs.json nor one of the papers' layouts")


def all_sets(folder: Path, descriptor: str | None = None) -> Sets:
    """Perhaps none. All their files exist. With a `descriptor`, those are PointDSC's, if it has any."""
    if (folder / "pairs.json").is_file():
        sets = {folder.resolve().name: _listed_pairs(folder / "pairs.json")}
    else:
        sets = {name: pairs for layout in LAYOUTS for name, pairs in layout(folder, descriptor).items()}
    for name, pairs in sets.items():
        if not pairs:
            raise InputError(f"the set {name} in {folder} has no pairs")
        for path in sorted({path for pair in pairs for path in pair[:2]}):
            if not split_scan_number(path)[0].is_file():
                raise InputError(f"the set {name} needs {path}, which is missing")
    return sets


def _listed_pairs(listing: Path) -> list[KnownPair]:
    def scan(name: object) -> Path:
        options = [listing.parent / f"{name}{suffix}" for suffix in (*SUFFIXES, "")]
        return next((path for path in options if split_scan_number(path)[0].is_file()), options[0])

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
