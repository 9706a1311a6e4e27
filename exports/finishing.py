"""From a checkpoint to a model that is ready for use, and how it compares with its starting model."""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import track

from o3d_lepard.atomic import replacing
from o3d_lepard.evaluation.measures import is_right_warp
from o3d_lepard.exports.onnx_export import export_model
from o3d_lepard.lightning_modules.recipe_module import RecipeModule
from o3d_lepard.lightning_modules.scenes.pairs import PairSource, ScanPair
from o3d_lepard.model_file import ModelFile
from o3d_lepard.poses import make_pose, random_rotation

_TESTED_PAIRS = 100


class Comparison(NamedTuple):
    """Counts of right poses."""

    pairs: int
    before: int
    after: int

    def __str__(self) -> str:
        pairs, before, after = self
        outcome = "about as good as the old one"
        if after < before:
            outcome = "WORSE than the old one here. Keep the old one, or train for longer or on more scans"
        elif after - before > 0.03 * pairs:
            outcome = f"better: it has {(after - before) / (pairs - before):.0%} fewer failures"
        recalls = f"{before / pairs:.0%} before, {after / pairs:.0%} after"
        return f"Recall on {pairs} pairs from the scans kept apart: {recalls}.\nThe new model is {outcome}."


def finish(
    module: RecipeModule,
    output: Path,
    calibration_pairs: int,
    start: Path | None = None,
    own: PairSource | None = None,
) -> None:
    """`start` lends its graphs, and `own` are the user's pairs that training has not seen."""
    with replacing(output) as draft:
        export_model(module.network, module.card, draft, ModelFile.read(start) if start else None)
        if calibration_pairs and not module.recipe.is_published:
            # These need Open3D, which GPU servers may lack.
            from o3d_lepard.exports.calibration import calibrate
            from o3d_lepard.exports.warp_calibration import calibrate_warps

            (calibrate_warps if module.recipe.method == "deformable" else calibrate)(
                draft, calibration_pairs, own
            )


def compare(old: Path, new: Path, held_out: PairSource, pairs: int = _TESTED_PAIRS) -> Comparison:
    """From random poses."""
    rng, counts = np.random.default_rng(0), [0, 0]
    method = ModelFile.read(new).card.architecture.method
    for pair in track(islice(held_out(rng), pairs), "Comparing", pairs):
        turn = random_rotation(rng)
        for index, model in enumerate((old, new)):
            counts[index] += _succeeds(model, method, pair, turn)
    return Comparison(pairs, *counts)


def _succeeds(model: Path, method: str, pair: ScanPair, turn: np.ndarray) -> bool:
    """An estimator is tried on FPFH's matches."""
    from o3d_lepard import register, register_deformable
    from o3d_lepard.exports.calibration import is_right

    source, target = pair.source @ turn, pair.target
    if pair.moved is not None:
        warp = register_deformable(source, target, matcher=model)
        return is_right_warp(warp.points, pair.moved, target, warp.voxel_size)
    is_matcher = method == "lepard"
    result = register(
        source, target, matcher=model if is_matcher else "fpfh", estimator="auto" if is_matcher else model
    )
    return is_right(source, target, make_pose(turn), result.voxel_size)(result.transformation)
