"""What `register_deformable` returns, and its file."""

import json
import os
import zipfile
import zlib
from copy import deepcopy
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import open3d as o3d

from o3d_lepard.atomic import replacing
from o3d_lepard.deformable.field import WarpField
from o3d_lepard.errors import InputError
from o3d_lepard.files.clouds import read_cloud
from o3d_lepard.matches import Matches
from o3d_lepard.points import as_points

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class DeformableResult:
    points: np.ndarray  # the source's, row for row, moved onto the target
    point_confidences: np.ndarray
    matches: Matches
    field: WarpField
    trusted: bool
    confidence: float
    reason: str
    rigid: bool
    device: str

    @property
    def voxel_size(self) -> float:
        return self.field.voxel

    def warp(self, geometry: Any) -> Any:
        """Moves anything that lies in the source's frame: N x 3 points, an Open3D cloud or mesh, or a file.

        A cloud or a mesh comes back as a copy, with its colours and faces, and its normals turned.
        """
        match geometry:
            case str() | os.PathLike():
                return self.warp(read_cloud(geometry))
            case o3d.t.geometry.PointCloud() | o3d.t.geometry.TriangleMesh():
                return self._warp_tensors(geometry.clone())
            case o3d.geometry.PointCloud():
                return self._warp_legacy(deepcopy(geometry), "points", "normals")
            case o3d.geometry.TriangleMesh():
                mesh = self._warp_legacy(deepcopy(geometry), "vertices", "vertex_normals")
                return mesh.compute_triangle_normals() if mesh.has_triangle_normals() else mesh
        return self.field.apply(as_points(geometry)).points

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON; of the points and the matches, only their numbers."""
        counts = {"points": len(self.points), "matches": len(self.matches.pairs)}
        return self._plain_fields() | {"voxel_size": self.voxel_size} | counts

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a NumPy archive, whole or not at all."""
        arrays: dict[str, Any] = {"points": self.points, "point_confidences": self.point_confidences}
        for part in ("matches", "field"):
            arrays |= {f"{part}_{name}": own for name, own in getattr(self, part)._asdict().items()}
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            np.savez(file, format_version=FORMAT_VERSION, verdict=json.dumps(self._plain_fields()), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """What `save` wrote. Never runs code from the file."""
        try:
            with np.load(path) as stored:
                if (version := int(stored["format_version"])) > FORMAT_VERSION:
                    raise ValueError(f"it has format version {version}; upgrade o3d-lepard")
                matches = Matches(*(stored[f"matches_{name}"] for name in Matches._fields))
                field = WarpField(*(stored[f"field_{name}"][()] for name in WarpField._fields))
                verdict = json.loads(str(stored["verdict"]))
                return cls(stored["points"], stored["point_confidences"], matches, field, **verdict)
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot load {path} as a saved warp: {error}") from error

    def __repr__(self) -> str:
        return (
            f"DeformableResult with trusted={self.trusted} ({self.reason}), and {len(self.matches.pairs):,} "
            "matches. Access points or call warp to get the result."
        )

    def _plain_fields(self) -> dict[str, Any]:
        values = {own.name: getattr(self, own.name) for own in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, str | float | bool)}

    def _warp_legacy(self, geometry: Any, points: str, normals: str) -> Any:
        given = [np.asarray(getattr(geometry, name)) for name in (points, normals)]
        warped = self.field.apply(given[0], given[1] if len(given[1]) == len(given[0]) else None)
        for array, values in zip(given, warped, strict=False):
            array[:] = array if values is None else values
        return geometry

    def _warp_tensors(self, geometry: Any) -> Any:
        is_mesh = isinstance(geometry, o3d.t.geometry.TriangleMesh)
        table = geometry.vertex if is_mesh else geometry.point
        if names := [name for name in ("positions", "normals") if name in table]:
            warped = self.field.apply(*(as_points(table[name].cpu().numpy()) for name in names))
            for name, values in zip(names, warped, strict=False):
                table[name] = o3d.core.Tensor(values, table[name].dtype, table[name].device)
        return geometry.compute_triangle_normals() if is_mesh and "normals" in geometry.triangle else geometry
