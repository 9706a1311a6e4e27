"""A small generated pair that ships with the package: two depth scans of one room, in metres."""

from pathlib import Path

import numpy as np

DEMO_FILE = Path(__file__).parent / "data" / "demo.npz"


def demo_pair() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The source, the target, and the true pose of the one in the other."""
    with np.load(DEMO_FILE) as arrays:
        return arrays["source"].astype(np.float64), arrays["target"].astype(np.float64), arrays["truth"]
