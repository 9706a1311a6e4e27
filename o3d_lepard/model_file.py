"""A model on disk: one zip file with its card, its weights and the graphs that read them."""

from __future__ import annotations

import json
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from o3d_lepard.atomic import replacing
from o3d_lepard.errors import ModelError

FORMAT_VERSION = 1
SHIPPED_MODEL = Path(__file__).parent / "data" / "lepard.zip"
GRAPHS = ("encode", "match", "rematch", "estimate")
WEIGHTS = "weights.safetensors"
_CARD = "model.json"
_MOST_BYTES = 1 << 30


@dataclass(frozen=True)
class Architecture:
    """By level: fine, middle, coarse."""

    widths: tuple[int, ...]
    budgets: tuple[int, ...]  # the most points per cloud that the network was trained on
    blocks: int


@dataclass(frozen=True)
class Training:
    recipe: str
    pairs: int


@dataclass(frozen=True)
class ModelCard:
    architecture: Architecture
    verdict: dict[str, float]  # the weight of each kind of evidence for a pose
    lineage: tuple[Training, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> ModelCard:
        if fields["format_version"] != FORMAT_VERSION:
            raise ModelError(
                f"it has format version {fields['format_version']}, and this o3d-lepard reads version "
                f"{FORMAT_VERSION}; upgrade o3d-lepard"
            )
        shape = fields["architecture"]
        return cls(
            Architecture(
                tuple(map(int, shape["widths"])), tuple(map(int, shape["budgets"])), int(shape["blocks"])
            ),
            {name: float(weight) for name, weight in dict(fields["verdict"]).items()},
            tuple(Training(**step) for step in fields["lineage"]),
        )


@dataclass(frozen=True)
class ModelFile:
    card: ModelCard
    weights: bytes  # safetensors, in half precision and keyed by parameter name
    graphs: dict[str, bytes]  # ONNX, with the weights as external data

    @classmethod
    def read(cls, path: Path) -> ModelFile:
        if not path.is_file():
            raise ModelError(f"there is no model file {path}")
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
                    raise ModelError("it unpacks to more than 1 GiB")
                card = ModelCard.from_dict(json.loads(archive.read(_CARD)))
                return cls(
                    card, archive.read(WEIGHTS), {name: archive.read(f"{name}.onnx") for name in GRAPHS}
                )
        except (ModelError, OSError) as error:
            raise ModelError(f"cannot use the model {path}: {error}") from error
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            KeyError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            raise ModelError(f"{path} is damaged, or is not an o3d-lepard model: {error}") from error

    def write(self, path: Path) -> None:
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            # A bare ZipInfo has a fixed date, so equal models are equal files.
            archive.writestr(zipfile.ZipInfo(_CARD), json.dumps(self.card.to_dict(), indent=2))
            archive.writestr(zipfile.ZipInfo(WEIGHTS), self.weights)
            for name, graph in self.graphs.items():
                archive.writestr(zipfile.ZipInfo(f"{name}.onnx"), graph, zipfile.ZIP_DEFLATED)
