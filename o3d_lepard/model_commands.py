"""The subcommands that make models and their data. Each imports only what it needs."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from o3d_lepard.atomic import check_output
from o3d_lepard.errors import InputError
from o3d_lepard.model_file import SHIPPED
from o3d_lepard.options import Device

_CALIBRATION_PAIRS = 1500
_OWN_CALIBRATION_PAIRS = 200
_OWN_MINUTES = 15
_TOO_FEW = "--calibrate needs at least 200 pairs to fit the verdict, or 0 to keep it"

_OUTPUT = Option("--output", "-o", help="The model file to write, such as model.zip.")


def train(
    recipe: Annotated[
        str, Argument(help="lepard, deformable, pointdsc, a published-... recipe, or a TOML file.")
    ] = "lepard",
    data: Annotated[
        Path | None, Option(help="A folder of your scans or animations, or a paper's data set.")
    ] = None,
    output: Annotated[Path | None, _OUTPUT] = None,
    minutes: Annotated[
        float | None, Option(min=0.01, help="How long to train.", show_default="15 on your scans")
    ] = None,
    pairs: Annotated[
        int | None, Option(min=1, help="Or for how many pairs.", show_default="the recipe's")
    ] = None,
    run: Annotated[
        Path | None,
        Option(help="For the checkpoint and logs. A run found there resumes.", show_default="under runs/"),
    ] = None,
    start: Annotated[
        Path | None, Option(help="The model to start from.", show_default="the shipped one")
    ] = None,
    calibrate: Annotated[
        int | None,
        Option(min=0, help="With -o, fit the verdict on this many pairs.", show_default="200 on your scans"),
    ] = None,
    test_pairs: Annotated[
        int, Option(min=1, help="With -o, compare old and new on this many of your pairs.")
    ] = 100,
    device: Device = "auto",
    processes: Annotated[
        int | None, Option(min=1, help="For DDP.", show_default="one per GPU or core")
    ] = None,
) -> None:
    """Trains Lepard or PointDSC: on your scans, on generated ones, or as in the papers."""
    from lightning.pytorch.utilities import rank_zero_only

    from o3d_lepard.exports import finishing
    from o3d_lepard.lightning_modules import own_animations, own_scans, training
    from o3d_lepard.lightning_modules.recipe import Recipe

    settings = Recipe.load(recipe)
    start = training.starting_model(settings, start)
    if settings.is_published and (not data or pairs):
        raise InputError(f"{settings.name} needs --data, and its length is in epochs or --minutes")
    if minutes and pairs:
        raise InputError("give the run's length in --minutes or in --pairs, not in both")
    if output:
        check_output(output, *filter(None, [start, Path(recipe)]))
    if calibrate and calibrate < 200 and not data:
        raise InputError(_TOO_FEW)
    open_folder = own_animations.open_animations if settings.method == "deformable" else own_scans.open_folder
    own = open_folder(data) if data and not settings.is_published else None
    if own:
        rank_zero_only(print)(own.summary)
        minutes = minutes or (0 if pairs else _OWN_MINUTES)
    folder = str(data.resolve()) if data else ""
    settings = replace(settings, data=folder, pairs=pairs or settings.pairs, minutes=minutes or 0)
    run = run or Path("runs", f"{settings.name}-{Path(folder).name}" if data else settings.name)
    if not (checkpoint := training.train(settings, run, start, device, processes, own)):
        return
    if not output:
        print(f"Trained. Next: o3d-lepard export {checkpoint} -o model.zip")
        return
    calibrate = calibrate if calibrate is not None else _OWN_CALIBRATION_PAIRS if own else _CALIBRATION_PAIRS
    finishing.finish(
        training.load_checkpoint(checkpoint), output, calibrate, start, own.held_out if own else None
    )
    print(f"Wrote {output}")
    if own and start:
        print(finishing.compare(start, output, own.held_out, test_pairs))


def render(
    meshes: Annotated[Path, Argument(help="A folder with a mesh file for each frame, or with such folders.")],
    output: Annotated[Path, Option("--output", "-o", help="The new folder to write.")],
    pairs: Annotated[int, Option(min=1, help="How many.")] = 100,
) -> None:
    """Makes pairs of depth scans with their true flow from animated meshes, for evaluate or train."""
    from o3d_lepard.lightning_modules.own_animations import write_pairs

    write_pairs(meshes, output, pairs)
    print(f"Wrote {pairs} pairs to {output}")


def export(
    output: Annotated[
        Path,
        Option("--output", "-o", help="A model (.zip) from a checkpoint, or one graph (.onnx) from a model."),
    ],
    source: Annotated[
        str,
        Argument(help="A checkpoint that train wrote; or lepard, pointdsc, deformable or a model's path."),
    ] = "lepard",
    calibrate: Annotated[
        int,
        Option(min=0, help="Fit the verdict on this many generated pairs; 0 keeps the starting model's."),
    ] = _CALIBRATION_PAIRS,
    estimator: Annotated[
        Path | None, Option(help="The PointDSC model inside a rigid graph.", show_default="the shipped one")
    ] = None,
    batch: Annotated[int | None, Option(min=1, max=256, help="A graph for this many pairs at once.")] = None,
) -> None:
    """Turns a checkpoint into a model, or a model into one self-contained ONNX graph for C++ hosts."""
    path = SHIPPED.get(source, Path(source))
    check_output(output, path, *filter(None, [estimator]))
    if output.suffix.lower() == ".onnx":
        if path.suffix.lower() == ".ckpt":
            raise InputError(
                f"a graph is made from a model, so first run: o3d-lepard export {path} -o model.zip"
            )
        from o3d_lepard.exports.standalone.writing import write_standalone

        write_standalone(path, output, estimator, batch)
    elif source in SHIPPED or estimator or batch:
        raise InputError(
            f"cannot write {output}: name a checkpoint for a model, or an .onnx file for a graph"
        )
    elif 0 < calibrate < 200:
        raise InputError(_TOO_FEW)
    else:
        from o3d_lepard.exports.finishing import finish
        from o3d_lepard.lightning_modules.training import load_checkpoint, starting_model

        module = load_checkpoint(path)
        finish(module, output, calibrate, starting_model(module.recipe, None))
    print(f"Wrote {output}")


def import_(
    checkpoint: Annotated[Path, Argument(help="Lepard's model_best_loss.pth, or PointDSC's model_best.pkl.")],
    output: Annotated[Path, _OUTPUT],
    inlier_distance: Annotated[
        float | None, Option(min=0, help="PointDSC's, in training.", show_default="from its config.json")
    ] = None,
    entangled: Annotated[
        bool, Option("--entangled", help="A Lepard that was trained with that ablation.")
    ] = False,
    position_code: Annotated[
        Literal["rotary", "sinusoidal"], Option(help="Lepard's, in training.")
    ] = "rotary",
) -> None:
    """Turns a checkpoint of Lepard's or PointDSC's authors into a model for --matcher or --estimator."""
    from o3d_lepard.exports.importing import import_checkpoint

    check_output(output, checkpoint)
    if unused := import_checkpoint(
        checkpoint, output, inlier_distance, entangled=entangled, position_code=position_code
    ):
        print(f"Skipped keys that the network has no use for: {', '.join(unused)}")
    print(f"Wrote {output}")
