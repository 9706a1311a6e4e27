"""From scans in any order and any pose to one frame."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from o3d_lepard.cloud import CloudLike
from o3d_lepard.errors import InputError
from o3d_lepard.lepard import LepardMatcher
from o3d_lepard.model_file import SHIPPED_LEPARD
from o3d_lepard.parallel import usable_cores
from o3d_lepard.plugins.multiway.growth import Growth
from o3d_lepard.plugins.multiway.links import Setting
from o3d_lepard.plugins.multiway.pose_graph import Poses
from o3d_lepard.plugins.multiway.result import MultiwayResult
from o3d_lepard.plugins.multiway.scans import FIRST_SHARE, common_voxels, encoded, load_pieces
from o3d_lepard.plugins.multiway.store import Runner, open_store
from o3d_lepard.poses import centred, checked_pose, exactly_rigid, make_pose
from o3d_lepard.registry import resolve_lepard
from o3d_lepard.runtime import Device, check_hardware, load_runtime

MOST_SCANS = 2000


def register_many(
    clouds: Iterable[CloudLike],
    reference: int | None = None,
    executor: Executor | None = None,
    *,
    init: Sequence[ArrayLike | None] | None = None,
    progress_file: str | os.PathLike[str] | None = None,
    matcher: str | os.PathLike[str] = "lepard",
    device: Device = "auto",
    threads: int | None = None,
) -> MultiwayResult:
    """Gives scans in any order and any pose a pose in one frame. None is forced in.

    Args:
        clouds: Anything that `register` takes. Files are read one by one, and not kept at full size.
        reference: The index of the scan that stays where it is; by default the largest group's first.
            If it fits no other, no scan gets a pose.
        executor: Runs the pairs; by default on threads.
        init: A rough pose into a common frame for each scan, or None where there is none.
        progress_file: Keeps finished pairs, so that the same call after a kill does not redo them.
        matcher: "lepard", or the path of a retrained one.
        device: "auto" takes CUDA where that works, and else the CPU.
        threads: The most CPU threads to use here; by default all cores.

    Raises:
        InputError: A cloud, an argument or the model cannot be used. That is found before the long work.
    """
    if isinstance(clouds, str | os.PathLike) or not isinstance(clouds, Iterable):
        raise InputError("clouds must be a list of scans, such as sorted(Path('scans').glob('*.ply'))")
    clouds = list(clouds)
    if not 2 <= len(clouds) <= MOST_SCANS:
        raise InputError(f"merging takes from 2 to {MOST_SCANS:,} scans, not {len(clouds):,}")
    if reference is not None and not (isinstance(reference, Integral) and 0 <= reference < len(clouds)):
        raise InputError(f"reference must be the index of one of the {len(clouds)} scans, not {reference!r}")
    rough = _checked_init(init, len(clouds))
    check_hardware(device, threads)
    model, threads = resolve_lepard(matcher, SHIPPED_LEPARD, "merging"), threads or usable_cores()
    runtime = load_runtime(model, device, 1)
    runtime.model.require("lepard", model)
    pieces = load_pieces(clouds, threads)
    with ExitStack() as stack:
        store = stack.enter_context(open_store(Path(progress_file) if progress_file else None))
        pieces = encoded(pieces, LepardMatcher(runtime), threads)
        setting = Setting(model, device, common_voxels(pieces, FIRST_SHARE), common_voxels(pieces, 1.0))
        centres = np.array([piece.cloud.surface.centre for piece in pieces])
        runner = Runner(setting, pieces, executor or stack.enter_context(ThreadPoolExecutor(threads)), store)
        groups, links, disputes = Growth(runner).grow(
            {k: exactly_rigid(centred(pose, centres[k], np.zeros(3))) for k, pose in rough.items()}
        )

    groups = sorted((own for own in groups if len(own) > 1), key=lambda own: reference not in own)
    poses: Poses = {}
    for group in groups:
        still = reference if reference is not None and reference in group else min(group)
        into_frame = make_pose(shift=centres[still]) @ np.linalg.inv(group[still])
        poses |= {index: into_frame @ pose for index, pose in group.items()} | {
            still: make_pose(shift=centres[still])
        }
    grouped = [sorted(group) for group in groups]
    return MultiwayResult(
        groups=grouped,
        unplaced=sorted(set(range(len(clouds))).difference(*grouped)),
        disputes=sorted(link[:2] for link in disputes),
        voxel_size=setting.voxels[-1],
        device=runtime.device,
        surfaces=[piece.cloud.surface.points for piece in pieces],
        centres=centres,
        centred_poses=poses,
        links=links,
        main=grouped[0] if grouped and reference in (None, *grouped[0]) else [],
    )


def _checked_init(init: Sequence[ArrayLike | None] | None, count: int) -> Poses:
    try:
        if init is not None and len(init) != count:
            raise ValueError(f"it has {len(init)} poses for {count} scans")
        return {
            k: checked_pose(pose) for k, pose in enumerate(() if init is None else init) if pose is not None
        }
    except (TypeError, ValueError) as error:
        raise InputError(f"init cannot be used: {error}") from None
