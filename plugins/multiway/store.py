"""Runs tasks on an executor, and keeps what they find, so that a run that was killed can go on."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from o3d_lepard.errors import InputError
from o3d_lepard.model_file import ModelFile
from o3d_lepard.plugins.multiway.links import Link, Setting, Task, find_link
from o3d_lepard.plugins.multiway.scans import Piece
from o3d_lepard.progress import with_progress

FORMAT_VERSION = 1
_MARK = 0x6F33646C  # SQLite's application_id, so that no other database is ever written to
_QUEUED = 256  # tasks


@contextmanager
def open_store(path: Path | None) -> Iterator[sqlite3.Connection]:
    is_new = path is None or not path.exists() or not path.stat().st_size
    try:
        with closing(sqlite3.connect(path or ":memory:", autocommit=True)) as store:
            if is_new:
                store.executescript(
                    f"BEGIN; PRAGMA application_id = {_MARK}; PRAGMA user_version = {FORMAT_VERSION};"
                    "CREATE TABLE links (task TEXT PRIMARY KEY, found TEXT); COMMIT"
                )
            mark, version = (
                store.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
            )
            if mark != _MARK or version > FORMAT_VERSION:
                raise sqlite3.DatabaseError("another program or a newer o3d-lepard wrote it")
            store.execute("PRAGMA synchronous = NORMAL")
            yield store
    except sqlite3.DatabaseError as error:
        raise InputError(f"cannot keep the progress in {path}: {error}") from error


@dataclass
class Runner:
    setting: Setting
    pieces: Sequence[Piece]
    executor: Executor
    store: sqlite3.Connection

    def __post_init__(self) -> None:
        model = ModelFile.read(self.setting.model)
        self._salt = hashlib.sha256(model.weights + repr((model.card, self.setting[2:])).encode()).digest()

    def run(self, tasks: Sequence[Task], title: str) -> list[Link]:
        keys = [self._key(task) for task in tasks]
        new = {key: task for key, task in zip(keys, tasks, strict=True) if self._stored(key) is None}
        sources = [self.pieces[task.source] for task in new.values()]
        targets = [self.pieces[task.target] for task in new.values()]
        # Not every executor's own map can hold tasks back.
        found = Executor.map(
            self.executor,
            find_link,
            [self.setting] * len(new),
            new.values(),
            sources,
            targets,
            buffersize=_QUEUED,
        )
        for link, key in zip(with_progress(found, title, len(new)), new, strict=True):
            self.store.execute(
                "INSERT OR REPLACE INTO links VALUES (?, ?)",
                (key, json.dumps(link and link[2:], default=np.ndarray.tolist)),
            )
        links = []
        for key, task in zip(keys, tasks, strict=True):
            if values := json.loads(self._stored(key) or "null"):
                pose, confidence, probes, *rest = values
                links.append(
                    Link(task.source, task.target, np.array(pose), confidence, np.array(probes), *rest)
                )
        return links

    def _stored(self, key: str) -> str | None:
        row = self.store.execute("SELECT found FROM links WHERE task = ?", (key,)).fetchone()
        return row and row[0]

    def _key(self, task: Task) -> str:
        """From all that the answer rests on, so that no changed scan or model passes for the old one."""
        guess = None if task.guess is None else (task.guess.round(6) + 0).tolist()
        parts = task.work, self.pieces[task.source].digest, self.pieces[task.target].digest, guess
        return hashlib.sha256(self._salt + repr(parts).encode()).hexdigest()
