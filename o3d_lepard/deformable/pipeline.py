"""From two scans of a shape that has moved to a warp, with a verdict."""

import os

import numpy as np

from o3d_lepard.cloud import CloudLike, PreparedCloud, prepare_pair
from o3d_lepard.contact import measure_self_contact
from o3d_lepard.deformable.confidence import evidence, probability
from o3d_lepard.deformable.field import WarpField
from o3d_lepard.deformable.fitting import Fit, fit_warp
from o3d_lepard.deformable.result import DeformableResult
from o3d_lepard.lepard import LepardMatcher
from o3d_lepard.matched_rows import matched_rows
from o3d_lepard.matches import PointMatches
from o3d_lepard.model_file import SHIPPED_DEFORMABLE
from o3d_lepard.registry import resolve_lepard
from o3d_lepard.runtime import Device, load_runtime
from o3d_lepard.sheet import Sheet
from o3d_lepard.units import unit_trouble
from o3d_lepard.verdict import FEATURELESS_CONFIDENCE, SLIDES

_SURE = "the matches support this warp well"
_WEAK = "the matches support no warp well; the scans may overlap too little, or show different things"
_TRUSTED_ABOVE = 0.95  # above it, over 98% of generated warps are right
_LEAST_MATCH_CONFIDENCE = 0.05
_MATCH_REACH = 1.0  # in coarse voxels


def register_deformable(
    source: CloudLike,
    target: CloudLike,
    *,
    matcher: str | os.PathLike[str] = "lepard",
    device: Device = "auto",
    threads: int | None = None,
) -> DeformableResult:
    """Bends `source` onto `target`: two partial scans of one body, from any side and in any common unit.

    Args:
        source, target: Open3D clouds or meshes, N x 3 arrays, paths, or the results of `prepare`.
        matcher: "lepard", or the path of a deformable model.
        device: "auto" takes CUDA where that works, and else the CPU.
        threads: The most CPU threads for the network; by default all cores.

    Raises:
        InputError: A cloud, an argument or the model cannot be used. A pair that merely does not fit
            comes back with `trusted=False`.
    """
    lepard = load_deformable(matcher, device, threads)
    runtime, weights = lepard.runtime, lepard.runtime.model.card.verdict
    source, target = prepare_pair(source, target, runtime.threads)

    def fits(own: np.ndarray, other: np.ndarray) -> bool:
        rescaled = fit_warp(lepard, *prepare_pair(own, other, runtime.threads))
        return rescaled is not None and probability(evidence(rescaled)[0], weights) > _TRUSTED_ABOVE

    centres = np.array([source.surface.centre, target.surface.centre])
    if fit := fit_warp(lepard, source, target):
        whole, each = evidence(fit)
        confidence, confidences = float(probability(whole, weights)), probability(each, weights)
        reason = _SURE if confidence > _TRUSTED_ABOVE else _WEAK
        if any(_is_featureless(sheet) for sheet in (fit.source, fit.target)):
            confidence, reason = min(confidence, FEATURELESS_CONFIDENCE), SLIDES
            confidences = confidences.clip(max=FEATURELESS_CONFIDENCE)
        poses = fit.poses[:, :3] * (1, 1, 1, fit.voxel)
        field = WarpField(fit.source.points * fit.voxel, poses, confidences, centres, fit.voxel)
    else:
        confidence, reason, field = 0.0, _WEAK, _no_warp(source)
    if confidence <= _TRUSTED_ABOVE and (trouble := unit_trouble(source, target, fits)):
        confidence, reason, field = 0.0, trouble, field._replace(confidences=0 * field.confidences)
    warped = field.apply(source.points)
    return DeformableResult(
        warped.points,
        warped.confidences,
        matched_rows(source, target, fit and _matches(fit, field.confidences), runtime.threads),
        field,
        trusted=confidence > _TRUSTED_ABOVE,
        confidence=confidence,
        reason=reason,
        rigid=bool(fit and fit.is_rigid),
        device=runtime.device,
    )


def load_deformable(matcher: object, device: Device, threads: int | None) -> LepardMatcher:
    path = resolve_lepard(matcher, SHIPPED_DEFORMABLE, "shapes that bend")
    return LepardMatcher(load_runtime(path, device, threads, "deformable"))


def _is_featureless(sheet: Sheet) -> bool:
    return bool(measure_self_contact(Sheet(sheet.points, 2 * sheet.spacing)).can_slide)


def _no_warp(source: PreparedCloud) -> WarpField:
    centres = np.array([source.surface.centre] * 2)
    return WarpField(np.zeros((1, 3)), np.eye(3, 4)[None], np.zeros(1), centres, source.surface.radius)


def _matches(fit: Fit, confidences: np.ndarray) -> PointMatches:
    """Each point that the warp lays on the target, with its nearest point there."""
    warped = fit.warped
    near, offsets, _ = fit.target.nearest(warped, _MATCH_REACH)
    found = PointMatches(
        fit.source.points[near] * fit.voxel, (warped[near] - offsets) * fit.voxel, confidences[near]
    )
    return found.best(int(np.sum(found.confidence > _LEAST_MATCH_CONFIDENCE)))
