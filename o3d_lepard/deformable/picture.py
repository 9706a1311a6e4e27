"""Draws a deformable result: its matches, and the distance that remains to the target."""

from pathlib import Path

import numpy as np
from PIL import ImageColor
from scipy.spatial import KDTree

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.deformable.result import DeformableResult
from o3d_lepard.poses import best_pose, move
from o3d_lepard.sheet import Sheet, every_nth
from o3d_lepard.viewing import SOURCE_COLOUR, TARGET_COLOUR, Layer, draw_panel, save_panels

_LINES = 40
_NEAR, _FAR = np.array([ImageColor.getrgb("#46be5a"), ImageColor.getrgb("#dc283c")])


def draw_warp(source: PreparedCloud, target: PreparedCloud, result: DeformableResult, path: Path) -> None:
    spacing, centre = max(cloud.surface.voxel_for(6000) for cloud in (source, target)), target.surface.centre
    axes = np.linalg.svd(target.surface.points, full_matrices=False)[2]
    view = (axes[[1, 0, 2]] * np.linalg.det(axes[[1, 0, 2]])).T  # from its broad side, and upright
    given = Sheet(source.surface.points, spacing).points + source.surface.centre
    fixed, warped = target.surface.points @ view, (result.warp(given) - centre) @ view
    beside = best_pose(given, warped)
    beside[0, 3] += fixed[:, 0].min() - move(given, beside)[:, 0].max() - 4 * spacing
    own, other = every_nth(result.matches.pairs, _LINES).T if len(result.matches.pairs) else ([], [])
    lines = np.stack([move(source.points[own], beside), (target.points[other] - centre) @ view], 1)
    target_layer, moved = Layer(Sheet(fixed, spacing), TARGET_COLOUR), Sheet(warped, spacing)
    gaps = KDTree(fixed).query(moved.points)[0] / result.voxel_size
    panels = {
        "Matches": draw_panel(
            [Layer(Sheet(move(given, beside), spacing), SOURCE_COLOUR), target_layer], lines
        ),
        "After": draw_panel([Layer(moved, SOURCE_COLOUR), target_layer]),
        "Distance to the target": draw_panel(
            [Layer(moved, _NEAR + gaps.clip(max=1)[:, None] * (_FAR - _NEAR))]
        ),
    }
    legend = {
        "source": SOURCE_COLOUR,
        "target": TARGET_COLOUR,
        "0": _NEAR,
        f"{result.voxel_size:.2g} or more": _FAR,
    }
    save_panels(panels, legend, path)
