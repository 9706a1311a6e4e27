"""The scans in a folder."""

import re
from pathlib import Path

from o3d_lepard.errors import InputError
from o3d_lepard.files import SUFFIXES

TRAJECTORY = re.compile(r".*\.log|(poses|trajectory|groundtruth)\.(txt|csv)", re.IGNORECASE)
_NOTES = re.compile(r"(readme|licen[cs]e|notes|pose|calib|times)\.txt|\..*", re.IGNORECASE)


def natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name.lower())]


def scans_in(folder: Path) -> list[Path]:
    """With scan2 before scan10, and without notes and trajectories."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    files = (path for path in folder.iterdir() if path.is_file() and path.suffix.lower() in SUFFIXES)
    return sorted(
        (p for p in files if not (TRAJECTORY.fullmatch(p.name) or _NOTES.fullmatch(p.name))),
        key=natural_order,
    )
