"""Writes scans of a kind of scene that the shipped models never saw, to retrain on: rolling, bare ground."""

from pathlib import Path

import numpy as np
import typer

from o3d_lepard.lightning_modules.scenes.dice import Dice
from o3d_lepard.lightning_modules.scenes.wear import Waves


def main(folder: Path, scans: int = 200):
    folder.mkdir()
    dice = Dice(np.random.default_rng(0))
    for index in range(scans):
        points = dice.rng.uniform(-20, 20, (30_000, 3)) * (1, 1, 0)
        points[:, 2] = sum(Waves(dice, length, 0.05 * length, 24)(points)[:, 0] for length in (20, 8, 3))
        np.save(folder / f"{index}.npy", points)


if __name__ == "__main__":
    typer.run(main)
