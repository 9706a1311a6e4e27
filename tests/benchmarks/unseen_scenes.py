"""Writes scans of a kind of scene that the shipped models never saw, to retrain on: tufts of foliage."""

from pathlib import Path

import numpy as np
import typer


def main(folder: Path, scans: int = 200):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for index in range(scans):
        tufts = rng.uniform(-1, 1, (60, 3)) * (3, 3, 1.5)
        points = rng.normal(rng.choice(tufts, 30_000), 0.16)
        np.save(folder / f"{index}.npy", points)


if __name__ == "__main__":
    typer.run(main)
