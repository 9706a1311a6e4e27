"""Draws a merged model, each scan in a colour of its own, and its pose graph."""

from pathlib import Path

import numpy as np
from PIL import ImageColor
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from o3d_lepard.plugins.multiway.result import MultiwayResult
from o3d_lepard.poses import move
from o3d_lepard.sheet import Sheet, every_nth
from o3d_lepard.viewing import Layer, Mark, draw_panel, save_panels
from o3d_lepard.voxels import cell_labels

_DOTS, _MOST_POINTS = 50_000, 2_000_000
_TILT = Rotation.from_euler("x", 25, degrees=True).as_matrix()  # so that walls show
_GOLDEN_ANGLE = 137.5  # keeps hues apart, however many there are


def draw_model(result: MultiwayResult, path: Path) -> None:
    """The main group, from its broad side."""
    poses = {index: result.centred_poses[index] for index in result.main}
    parts = [move(every_nth(result.surfaces[k], _MOST_POINTS // len(poses)), poses[k]) for k in poses]
    points, owners = np.concatenate(parts), np.repeat(result.main, list(map(len, parts)))
    centre = points.mean(0)
    view, spacing = np.linalg.svd(points - centre, full_matrices=False)[2].T @ _TILT, result.voxel_size / 6
    points = (points - centre) @ view
    spacing *= max(1, (cell_labels(points, spacing).max() / _DOTS) ** 0.5)
    sheet = Sheet(points, spacing)
    hues = np.array(
        [ImageColor.getrgb(f"hsv({k * _GOLDEN_ANGLE % 360:.0f},65%,95%)") for k in range(owners.max() + 1)]
    )
    colours = hues[owners[KDTree(points).query(sheet.points)[1]]]
    edges = [link[:2] for link in result.links if link.source in poses]
    places = {index: (pose[:3, 3] - centre) @ view for index, pose in poses.items()}
    lines = [np.array([places[index] for index in edge]) for edge in edges]
    marks = [Mark(place, tuple(hues[index]), str(index)) for index, place in places.items()]
    panels = {
        f"{len(poses)} of {len(result.centres)} scans": draw_panel([Layer(sheet, colours)]),
        f"{len(edges)} links": draw_panel([Layer(sheet, (235, 235, 235))], lines, marks),
    }
    save_panels(panels, {}, path)
