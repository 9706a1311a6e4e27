import os
from pathlib import Path

# Each of xdist's workers keeps to one core, since threads that spin for one another waste much time.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])

import numpy as np
import pytest

import o3d_lepard
from o3d_lepard.demo import demo_pair


def data_folder(name):
    """Real scans and golden vectors are for evaluation only, and are not part of the repository."""
    folder = Path(os.environ.get("O3D_LEPARD_TEST_DATA", "unset"), name)
    if not folder.is_dir():
        pytest.skip(f"O3D_LEPARD_TEST_DATA names no folder with {name}/")
    return folder


@pytest.fixture(scope="session")
def scans():
    return data_folder("scans")


@pytest.fixture(scope="session")
def reference():
    return data_folder("reference")


@pytest.fixture(scope="session")
def room():
    """A source, a target and the true pose. Read-only, so that writing to an input fails a test."""
    arrays = demo_pair()
    for array in arrays:
        array.flags.writeable = False
    return arrays


@pytest.fixture(scope="session")
def room_result(room):
    return o3d_lepard.register(*room[:2])


@pytest.fixture
def rng():
    return np.random.default_rng(0)
