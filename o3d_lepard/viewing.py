"""Shows a registered pair: as a picture, which needs no display, or in Open3D's viewer."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial.transform import Rotation

from o3d_lepard.atomic import check_output, replacing
from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.errors import InputError
from o3d_lepard.poses import centred, move
from o3d_lepard.sheet import Sheet

_PANEL = 640, 500
_MARGIN = 44
_OVERSAMPLING = 2
SOURCE_COLOUR, TARGET_COLOUR = (255, 170, 30), (40, 140, 235)
_VIEW = Rotation.from_euler("zx", [20, -58], degrees=True).as_matrix()  # from above and aside, if z is up


class Layer(NamedTuple):
    sheet: Sheet
    colours: ArrayLike  # one, or one for each point


class Mark(NamedTuple):
    place: np.ndarray
    colour: tuple[int, ...]
    label: str


def check_picture_output(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"cannot write {path}: the picture is written as .png")
    check_output(path)


def check_display() -> None:
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise InputError("--show needs a display, and there is none; --picture out.png works without")


def draw_before_and_after(source: PreparedCloud, target: PreparedCloud, pose: np.ndarray, path: Path) -> None:
    before, fixed = _placed(source, np.eye(4), target), target.surface.points
    gap, reach = np.linalg.norm(before.mean(0)), 3 * (source.surface.radius + target.surface.radius)
    title = "Before"
    if gap > reach:  # both would shrink to dots
        before, title = before - before.mean(0) * (1 - reach / gap), f"Before (drawn closer: {gap:.3g} apart)"
    spacing = max(cloud.surface.voxel_for(9000) for cloud in (source, target))
    behind = Layer(Sheet(fixed @ _VIEW.T, spacing), TARGET_COLOUR)
    panels = {
        text: draw_panel([Layer(Sheet(placed @ _VIEW.T, spacing), SOURCE_COLOUR), behind])
        for text, placed in {title: before, "After": _placed(source, pose, target)}.items()
    }
    save_panels(panels, {"source": SOURCE_COLOUR, "target": TARGET_COLOUR}, path)


def save_panels(panels: Mapping[str, Image.Image], legend: Mapping[str, Iterable[int]], path: Path) -> None:
    """Side by side, under their titles."""
    picture = Image.new("RGB", (len(panels) * _PANEL[0], _PANEL[1]))
    pen = ImageDraw.Draw(picture)
    for column, (title, panel) in enumerate(panels.items()):
        picture.paste(panel, (column * _PANEL[0], 0))
        pen.text((column * _PANEL[0] + 16, 10), title, "black", ImageFont.load_default(24))
    for row, (name, colour) in enumerate(legend.items()):
        pen.text((picture.width - 24, 12 + 22 * row), name, tuple(colour), ImageFont.load_default(18), "ra")
    with replacing(path) as draft:
        picture.save(draft, "PNG")


def show(source: PreparedCloud, target: PreparedCloud, pose: np.ndarray) -> None:
    """Returns when the window is closed."""
    import open3d as o3d

    viewer = o3d.visualization.Visualizer()
    if not viewer.create_window("o3d-lepard: source (orange) on target (blue)"):
        raise InputError("Open3D cannot open a window on this display; --picture out.png works without")
    for points, colour in (
        (_placed(source, pose, target), SOURCE_COLOUR),
        (target.surface.points, TARGET_COLOUR),
    ):
        cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))
        cloud.estimate_normals()
        viewer.add_geometry(cloud.paint_uniform_color(np.divide(colour, 255)))
    viewer.run()
    viewer.destroy_window()


def _placed(source: PreparedCloud, pose: np.ndarray, target: PreparedCloud) -> np.ndarray:
    """The source's surface about the target's centre, since drawing has no digits for map coordinates."""
    return move(source.surface.points, centred(pose, source.surface.centre, target.surface.centre))


def draw_panel(
    layers: list[Layer], lines: Iterable[np.ndarray] = (), marks: Iterable[Mark] = ()
) -> Image.Image:
    """Shaded dots, seen from +z and drawn from far to near, under `lines` (2 x 3 each) and `marks`."""
    points, spacing = np.concatenate([sheet.points for sheet, _ in layers]), layers[0].sheet.spacing
    colours = np.concatenate(
        [
            (0.45 + 0.55 * np.abs(sheet.normals @ (0.36, 0.48, 0.8)))[:, None] * np.asarray(own)
            for sheet, own in layers
        ]
    ).astype(int)
    size = np.multiply(_PANEL, _OVERSAMPLING)
    low, high = np.percentile(points[:, :2], [0.1, 99.9], axis=0)
    zoom = ((size - 2 * _MARGIN * _OVERSAMPLING) / np.maximum(high - low, spacing)).min()

    def on_panel(places: np.ndarray) -> Any:
        return ((places[..., :2] - (low + high) / 2) * (zoom, -zoom) + size / 2).tolist()

    panel, order = Image.new("RGB", tuple(size), "white"), np.argsort(points[:, 2])
    pen = ImageDraw.Draw(panel)
    for pixel, colour in zip(on_panel(points[order]), colours[order], strict=True):
        pen.circle(pixel, max(0.55 * zoom * spacing, _OVERSAMPLING), tuple(colour))
    for ends in lines:
        pen.line(on_panel(ends), "#333", _OVERSAMPLING)
    for place, colour, label in marks:
        x, y = on_panel(place)
        pen.circle((x, y), 8 * _OVERSAMPLING, colour, "#333")
        pen.text((x, y), label, "black", ImageFont.load_default(10 * _OVERSAMPLING), "mm")
    return panel.reduce(_OVERSAMPLING)
