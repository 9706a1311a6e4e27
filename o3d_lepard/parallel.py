"""Works on a source and a target at once. NumPy, SciPy and ONNX Runtime all release the GIL."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def both[A, B](first: Callable[[], A], second: Callable[[], B], threads: int) -> tuple[A, B]:
    if threads == 1:
        return first(), second()
    # A thread per call costs microseconds; a kept one would be lost in a fork.
    with ThreadPoolExecutor(1) as helper:
        pending = helper.submit(second)
        return first(), pending.result()
