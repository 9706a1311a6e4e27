"""Draws a pair before and after registration, with no display."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial.transform import Rotation

from o3d_lepard.atomic import replacing
from o3d_lepard.poses import move
from o3d_lepard.sheet import Sheet
from o3d_lepard.surface import Surface

_PANEL = 640, 500
_MARGIN = 44
_OVERSAMPLING = 2
_SOURCE_COLOUR, _TARGET_COLOUR = (255, 170, 30), (40, 140, 235)
_VIEW = Rotation.from_euler("zx", [20, -58], degrees=True).as_matrix()  # from above and aside, if z is up


def draw_before_and_after(source: np.ndarray, target: np.ndarray, pose: np.ndarray, path: Path) -> None:
    picture = Image.new("RGB", (2 * _PANEL[0], _PANEL[1]))
    for column, (title, placed) in enumerate({"Before": source, "After": move(source, pose)}.items()):
        panel = _panel(placed @ _VIEW.T, target @ _VIEW.T)
        ImageDraw.Draw(panel).text((16, 10), title, "black", ImageFont.load_default(24))
        picture.paste(panel, (column * _PANEL[0], 0))
    with replacing(path) as draft:
        picture.save(draft, "PNG")


def _panel(source: np.ndarray, target: np.ndarray) -> Image.Image:
    """Shaded dots, seen from +z and drawn from far to near."""
    spacing = Surface(np.r_[source, target]).voxel_for(14_000)
    sheets = Sheet(source, spacing), Sheet(target, spacing)
    points = np.concatenate([sheet.points for sheet in sheets]) * (1, -1, 1)
    colours = np.concatenate(
        [
            np.outer(0.45 + 0.55 * np.abs(sheet.normals @ (0.36, 0.48, 0.8)), colour)
            for sheet, colour in zip(sheets, (_SOURCE_COLOUR, _TARGET_COLOUR), strict=True)
        ]
    ).astype(int)
    size = np.multiply(_PANEL, _OVERSAMPLING)
    low, high = np.percentile(points[:, :2], [0.1, 99.9], axis=0)
    zoom = ((size - 2 * _MARGIN * _OVERSAMPLING) / (high - low)).min()
    pixels = (points[:, :2] - (low + high) / 2) * zoom + size / 2
    panel = Image.new("RGB", tuple(size), "white")
    pen = ImageDraw.Draw(panel)
    for index in np.argsort(points[:, 2]):
        pen.circle(pixels[index].tolist(), 0.55 * zoom * spacing, tuple(colours[index]))
    return panel.reduce(_OVERSAMPLING)
