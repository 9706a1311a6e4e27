"""The `o3d-lepard` command. Each subcommand imports only what it needs."""

from __future__ import annotations

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from o3d_lepard import model_commands
from o3d_lepard.atomic import check_outputs
from o3d_lepard.errors import InputError
from o3d_lepard.evaluate_command import evaluate
from o3d_lepard.merge_command import merge
from o3d_lepard.options import BAD_INPUT, UNSURE, AsJson, Device, Effort, Estimator, Matcher, Threads

if TYPE_CHECKING:
    from o3d_lepard.cloud import PreparedCloud
    from o3d_lepard.deformable.result import DeformableResult
    from o3d_lepard.files.columns import Scan
    from o3d_lepard.result import Registration

_SCORED_POINTS = 100_000  # enough for the digits that are printed
_POSE_SUFFIXES = "", ".txt", ".mat", ".xf"  # no other, or a slip for -o would replace a scan
_TRAINING_PACKAGES = {"lightning", "numba", "onnx", "onnxscript", "safetensors", "torch", "torchmetrics"}

app = typer.Typer(
    help="Aligns 3D scans with no parameters. Exit status: 0 trusted, 3 unsure, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_MOVED_SOURCE = Option("--output", "-o", help="Write the moved source: .ply, .pcd, .las, .laz or text.")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("o3d-lepard"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command()
def demo(
    picture: Annotated[Path, Option(help="The PNG file to draw.")] = Path("o3d-lepard-demo.png"),
) -> None:
    """Aligns two generated scans of a room, and draws them before and after."""
    from o3d_lepard import pipeline, viewing
    from o3d_lepard.cloud import prepare
    from o3d_lepard.demo import demo_pair
    from o3d_lepard.poses import rotation_error, shift_error

    viewing.check_picture_output(picture)
    source, target, truth = demo_pair()
    start = time.perf_counter()
    clouds = prepare(source), prepare(target)
    result = pipeline.find_pose(*clouds)
    seconds, pose = time.perf_counter() - start, result.transformation
    viewing.draw_before_and_after(*clouds, pose, picture)
    print(f"Registered {len(source):,} points to {len(target):,} in {seconds:.2f} s, loading included.")
    print(_describe(result))
    degrees, shift = rotation_error(pose, truth), shift_error(pose, truth, source.mean(0))
    print(f"Off the true pose by {degrees:.2f} degrees and {1000 * shift:.0f} mm. See {picture}")
    raise typer.Exit(0 if result.trusted else UNSURE)


@app.command()
def register(
    source: Annotated[
        Path, Argument(help="The scan or mesh to move. site.e57#2 is that file's second scan.")
    ],
    target: Annotated[Path, Argument(help="The one that stays.")],
    output: Annotated[Path | None, _MOVED_SOURCE] = None,
    pose: Annotated[Path | None, Option(help="Write the pose as a 4 x 4 text file.")] = None,
    picture: Annotated[Path | None, Option(help="Draw before and after, as a PNG file.")] = None,
    show: Annotated[bool, Option("--show", help="Open the result in Open3D's viewer.")] = False,
    init: Annotated[Path | None, Option(help="A guess at the pose, as a 4 x 4 text file.")] = None,
    within: Annotated[
        tuple[float, float] | None,
        Option(metavar="DEGREES DISTANCE", help="The most that the pose may differ from that guess."),
    ] = None,
    as_json: AsJson = False,
    effort: Effort = "auto",
    matcher: Matcher = "lepard",
    estimator: Estimator = "auto",
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Finds the pose that moves SOURCE onto TARGET."""
    from o3d_lepard import files, pipeline, pose_file, viewing

    _check_outputs([output, pose, picture], [source, target, init, Path(matcher), Path(estimator)])
    if pose and pose.suffix.lower() not in _POSE_SUFFIXES:
        raise InputError(f"cannot write {pose}: the pose is written as plain text, such as pose.txt")
    if picture:
        viewing.check_picture_output(picture)
    if show:
        viewing.check_display()
    guess = pose_file.read_pose(init) if init else None
    moving, clouds = _read_pair(source, target, output, threads)
    result = pipeline.find_pose(
        *clouds,
        init=guess,
        within=within,
        effort=effort,
        matcher=matcher,
        estimator=estimator,
        device=device,
        threads=threads,
    )
    print(json.dumps(result.to_dict()) if as_json else _describe(result), flush=True)
    if output:
        files.write_scan(files.moved_scan(moving, result.transformation), output)
    if pose:
        pose_file.write_pose(result.transformation, pose)
    if picture:
        viewing.draw_before_and_after(*clouds, result.transformation, picture)
    if show:
        viewing.show(*clouds, result.transformation)
    raise typer.Exit(0 if result.trusted else UNSURE)


@app.command()
def deform(
    source: Annotated[Path, Argument(help="The scan or mesh to bend.")],
    target: Annotated[Path, Argument(help="The same body in another pose.")],
    output: Annotated[Path | None, _MOVED_SOURCE] = None,
    warp: Annotated[Path | None, Option(help="Save the result as .npz, for DeformableResult.load.")] = None,
    picture: Annotated[
        Path | None, Option(help="Draw the matches and what error remains, as a PNG file.")
    ] = None,
    as_json: AsJson = False,
    matcher: Annotated[str, Option(help="lepard, or a deformable model's path.")] = "lepard",
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Bends SOURCE onto TARGET: a person, an animal or a soft object that has moved."""
    from o3d_lepard import viewing
    from o3d_lepard.deformable.picture import draw_warp
    from o3d_lepard.deformable.pipeline import register_deformable
    from o3d_lepard.files import placed_scan, write_scan
    from o3d_lepard.files.columns import NORMALS, stacked

    _check_outputs([output, warp, picture], [source, target, Path(matcher)])
    if warp and warp.suffix.lower() != ".npz":
        raise InputError(f"cannot write {warp}: the warp is written as .npz")
    if picture:
        viewing.check_picture_output(picture)
    moving, clouds = _read_pair(source, target, output, threads)
    result = register_deformable(*clouds, matcher=matcher, device=device, threads=threads)
    motion = "One rigid motion explains the pair" if result.rigid else "The source bends"
    summary = _describe_verdict(result)
    if count := len(result.matches.pairs):
        summary = f"{motion}, and {count:,} of its points are matched.\n{summary}"
    print(json.dumps(result.to_dict()) if as_json else summary, flush=True)
    if output:
        normals = stacked(moving.columns, NORMALS) if moving.has(NORMALS) else None
        turned = None if normals is None else result.field.apply(moving.points, normals).normals
        write_scan(placed_scan(moving, result.points, turned), output)
    if warp:
        result.save(warp)
    if picture:
        draw_warp(*clouds, result, picture)
    raise typer.Exit(0 if result.trusted else UNSURE)


app.command()(merge)
app.command()(evaluate)
app.command()(model_commands.train)
app.command()(model_commands.render)
app.command()(model_commands.export)
app.command("import")(model_commands.import_)


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    from o3d_lepard.files import split_scan_number

    check_outputs([path for path in outputs if path], [split_scan_number(path)[0] for path in inputs if path])


def _read_pair(
    source: Path, target: Path, output: Path | None, threads: int | None
) -> tuple[Scan, tuple[PreparedCloud, PreparedCloud]]:
    """The source as it will be written, in the target's coordinate system, and both clouds prepared."""
    from o3d_lepard import cloud, files
    from o3d_lepard.parallel import both, usable_cores

    threads = threads or usable_cores()
    moving, fixed = both(lambda: files.read_scan(source), lambda: files.read_scan(target), threads)
    if output:
        files.check_cloud_output(output, moving)
    system = fixed.coordinate_system or moving.coordinate_system
    return moving._replace(coordinate_system=system), cloud.prepare_pair(moving, fixed, threads)


def _describe_verdict(result: Registration | DeformableResult) -> str:
    verdict = "Trusted" if result.trusted else "NOT TRUSTED"
    return f"{verdict}, with {min(result.confidence, 0.99):.0%} confidence: {result.reason}."


def _describe(result: Registration) -> str:
    rows = [
        "".join(f"{value:20.12f}" if abs(value) < 1e5 else f"{value:20.6f}" for value in row)
        for row in result.transformation
    ]
    fitness, error = result.sampled_scores(_SCORED_POINTS)
    rivals = f" Rival poses: {len(result.rivals)}; --json lists them." if result.rivals else ""
    spread = f"Error: {error:.3g} in the scans' unit (RMS, between nearest points there)."
    return "\n".join(
        [
            "Pose, source into target:",
            *rows,
            _describe_verdict(result) + rivals,
            f"Overlap: {fitness:.0%} of the source lies within "
            f"{result.max_correspondence_distance:.3g} of the target.",
            *([spread] if fitness else []),
        ]
    )


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        _refuse(str(error))
    except ModuleNotFoundError as error:
        if error.name not in _TRAINING_PACKAGES:
            raise
        _refuse(
            f'this command needs {error.name}, from the train extra: uv pip install "path/to/clone[train]"'
        )


def _refuse(cause: str) -> None:
    print(f"error: {cause}", file=sys.stderr)
    sys.exit(BAD_INPUT)
