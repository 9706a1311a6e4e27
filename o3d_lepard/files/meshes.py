"""OBJ, STL, OFF and glTF, through trimesh."""

import re
from pathlib import Path

import numpy as np
import trimesh

from o3d_lepard.files.columns import COLOURS, POSITIONS, Scan, fan_triangles, unstacked
from o3d_lepard.files.rows import filled_lines
from o3d_lepard.poses import move


def read(path: Path) -> Scan:
    """All parts together, each where the file places it."""
    if path.suffix.lower() == ".off":
        _check_off_length(path)
    try:
        scene = trimesh.load_scene(path, process=False, skip_materials=True, maintain_order=True)
        placed = [scene.graph[node] for node in scene.graph.nodes_geometry]
    except Exception as error:  # trimesh lets the errors of its parsers through
        raise ValueError(f"it is cut short or damaged ({error})") from error
    vertices: list[np.ndarray] = []
    faces, colours = [], []
    for pose, name in placed:
        part = scene.geometry[name]
        if isinstance(part, trimesh.Trimesh | trimesh.PointCloud) and len(part.vertices):
            if len(getattr(part, "faces", ())):
                faces.append(np.asarray(part.faces) + sum(map(len, vertices)))
            if part.visual is not None and part.visual.kind == "vertex" and len(part.visual.vertex_colors):
                colours.append(np.asarray(part.visual.vertex_colors)[:, :3])
            vertices.append(move(np.asarray(part.vertices), pose))
    if not vertices:
        raise ValueError("it holds no vertices; it may be cut short")
    points = np.concatenate(vertices)
    columns = unstacked(points, POSITIONS)
    if len(colours) == len(vertices):
        columns |= unstacked(np.concatenate(colours), COLOURS)
    return Scan(columns, fan_triangles(faces, len(points)))


def _check_off_length(path: Path) -> None:
    """trimesh takes as many faces as there are."""
    with path.open("rb") as file:
        lines = filled_lines(file)
        counts = next(filter(None, (re.findall(rb"(?<![^\sF])\d+(?!\S)", line) for line in lines)), [])
        if sum(1 for _ in lines) < sum(map(int, counts[:2])):
            raise ValueError("it is cut short: it has fewer lines than its header promises")
