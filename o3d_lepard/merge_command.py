"""The `merge` subcommand."""

from __future__ import annotations

import json
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from o3d_lepard.atomic import check_outputs, replacing
from o3d_lepard.errors import InputError
from o3d_lepard.options import UNSURE, AsJson, Device, Threads

if TYPE_CHECKING:
    from o3d_lepard.plugins.multiway.result import MultiwayResult


def merge(
    folder: Annotated[Path, Argument(help="Holds the scans, in any order and any pose.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the merged cloud: .ply, .pcd, .las, .laz or text.")
    ] = None,
    poses: Annotated[Path | None, Option(help="Write the poses as a trajectory .log.")] = None,
    graph: Annotated[Path | None, Option(help="Write the pose graph as Open3D's .json.")] = None,
    picture: Annotated[Path | None, Option(help="Draw the model and its graph, as a PNG file.")] = None,
    reference: Annotated[str | None, Option(help="The name of the scan that stays where it is.")] = None,
    init: Annotated[Path | None, Option(help="A trajectory with a rough pose for each scan.")] = None,
    progress_file: Annotated[
        Path | None,
        Option(help="Keeps finished pairs.", show_default="beside the first output, until the end"),
    ] = None,
    as_json: AsJson = False,
    matcher: Annotated[str, Option(help="lepard, or a retrained one's path.")] = "lepard",
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Puts a folder of scans into one frame. After a kill, the same command goes on where it was."""
    import open3d as o3d

    from o3d_lepard import pose_file, viewing
    from o3d_lepard.files import SUFFIXES, check_cloud_output, folders, merging
    from o3d_lepard.files.columns import Scan
    from o3d_lepard.plugins.multiway.picture import draw_model
    from o3d_lepard.plugins.multiway.pipeline import register_many

    given = {path.resolve() for path in (init, progress_file) if path}
    files = [path for path in folders.scans_in(folder) if path.resolve() not in given]
    if len(files) < 2:
        raise InputError(f"{folder} has fewer than two scans, which end in {' '.join(SUFFIXES)}")
    outputs = [path for path in (output, poses, graph, picture) if path]
    check_outputs([*outputs, *filter(None, [progress_file])], [*files, *filter(None, [init, Path(matcher)])])
    for path, suffix in (poses, ".log"), (graph, ".json"):
        if path and path.suffix.lower() != suffix:
            raise InputError(f"cannot write {path}: it must be a {suffix} file")
    if output:
        check_cloud_output(output, Scan({}))
        if output.parent.samefile(folder):
            raise InputError(
                f"cannot write {output} among the scans, where the next run would take it for one"
            )
    if picture:
        viewing.check_picture_output(picture)
    names = [path.name for path in files]
    if reference and Path(reference).name not in names:
        raise InputError(
            f"the reference {reference} is not the name of a scan in {folder}, such as {names[0]}"
        )
    still = names.index(Path(reference).name) if reference else None
    passing = outputs[0].with_name(f".{outputs[0].name}.progress") if outputs and not progress_file else None
    result = register_many(
        files,
        still,
        init=pose_file.read_rough_poses(init, len(files)) if init else None,
        progress_file=progress_file or passing,
        matcher=matcher,
        device=device,
        threads=threads,
    )
    found = {index: pose for index, pose in enumerate(result.poses) if pose is not None}
    lines = _describe(result, names, still)
    if outputs and not found:
        lines.append("Nothing is written.")
    elif found and not outputs:
        lines.append("-o, --poses or --json would give you the result.")
    print(json.dumps({"scans": names} | result.to_dict()) if as_json else "\n".join(lines), flush=True)
    if output and found:
        merging.write_merged(
            {k: (files[k], pose) for k, pose in found.items()},
            files[min(found) if still is None else still],
            output,
        )
    if poses and found:
        pose_file.write_trajectory(found, len(files), poses)
    if graph and found:
        with replacing(graph) as draft:
            o3d.io.write_pose_graph(draft, result.pose_graph)  # it reports no failure
            if len(o3d.io.read_pose_graph(draft).nodes) != len(found):
                raise InputError(f"Open3D cannot write {graph}")
    if picture and found:
        draw_model(result, picture)
    if passing:
        passing.unlink()
    raise typer.Exit(0 if result.trusted else UNSURE)


def _describe(result: MultiwayResult, names: list[str], still: int | None) -> list[str]:
    import numpy as np

    from o3d_lepard.units import OTHER_UNIT_RATIO

    lines = [f"{len(result.main)} of {len(names)} scans have a place in the model."]
    for group in result.groups:
        if group != result.main:
            lines.append(f"These fit each other, but not the model: {', '.join(names[k] for k in group)}")
    if result.unplaced:
        lines.append(f"These fit nowhere: {', '.join(names[k] for k in result.unplaced)}")
    if still in result.unplaced:
        lines.append("The reference is one of them; choose another, or none.")
    widths = [float(np.linalg.norm(points.std(0))) for points in result.surfaces]
    usual = median_low([widths[k] for k in result.main] or widths)
    for k in result.unplaced:
        if not 1 / OTHER_UNIT_RATIO < (ratio := widths[k] / usual) < OTHER_UNIT_RATIO:
            lines.append(f"{names[k]} may be in another unit: it is {ratio:.4g} times as wide as the others.")
    if result.disputes:
        pairs = ", ".join(f"{names[a]} and {names[b]}" for a, b in result.disputes)
        lines.append(f"The model may be folded, for these also match in another way: {pairs}")
    return lines
