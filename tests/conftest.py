import os
from pathlib import Path

import numpy as np
import pytest

import o3d_lepard
from o3d_lepard.demo import demo_pair


@pytest.fixture(scope="session")
def scans():
    """The real scans, which are for evaluation only and are not part of the repository."""
    folder = Path(os.environ.get("O3D_LEPARD_TEST_DATA", "unset"), "scans")
    if not folder.is_dir():
        pytest.skip("O3D_LEPARD_TEST_DATA names no folder with scans/")
    return folder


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
