"""A model on disk: one zip file with its card, its weights and the graphs that read them."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args, get_origin, get_type_hints

from o3d_lepard.atomic import replacing
from o3d_lepard.errors import ModelError

FORMAT_VERSION = 1
SHIPPED_LEPARD = Path(__file__).parent / "data" / "lepard.zip"
SHIPPED_POINTDSC = SHIPPED_LEPARD.with_name("pointdsc.zip")
SHIPPED_DEFORMABLE = SHIPPED_LEPARD.with_name("deformable.zip")
SHIPPED = {path.stem: path for path in (SHIPPED_LEPARD, SHIPPED_POINTDSC, SHIPPED_DEFORMABLE)}
WEIGHTS = "weights.safetensors"
_CARD = "model.json"
_MOST_BYTES = 1 << 30


@dataclass(frozen=True)
class LepardArchitecture:
    """By level: fine, middle, coarse."""

    method: ClassVar[str] = "lepard"
    graphs: ClassVar = "encode", "match", "rematch", "estimate"

    widths: tuple[int, ...]
    budgets: tuple[int, ...]  # the most points per cloud that the network was trained on
    blocks: int


@dataclass(frozen=True)
class DeformableArchitecture(LepardArchitecture):
    method: ClassVar[str] = "deformable"


@dataclass(frozen=True)
class PointDSCArchitecture:
    method: ClassVar = "pointdsc"
    graphs: ClassVar = ("estimate",)

    width: int
    blocks: int
    most_matches: int  # more are thinned before the graph
    shortlist: int  # the most that reach its quadratic part


@dataclass(frozen=True)
class PublishedPointDSCArchitecture:
    """The distances are in the unit of the scans that it was trained on."""

    method: ClassVar = "published-pointdsc"
    graphs: ClassVar = ("estimate",)

    width: int
    blocks: int
    most_matches: int
    inlier_distance: float  # also the radius within which one seed suppresses another
    consistency_distance: float
    refinement_distance: float


@dataclass(frozen=True)
class PublishedLepardArchitecture:
    """The defaults are the paper's for 3DMatch. Lengths are in the unit of its training scans."""

    method: ClassVar = "published-lepard"
    graphs: ClassVar = "match", "estimate"

    base_width: int = 256
    width: int = 528
    cell: float = 0.025
    neighbour_limits: tuple[int, ...] = 37, 31, 33, 35
    position_unit: float = 0.08
    condition_limit: float = 30
    least_confidence: float = 0.05  # of a match
    mutual: bool = False
    # The paper's ablations.
    position_code: Literal["rotary", "sinusoidal"] = "rotary"
    entangled: bool = False
    matching: Literal["dual_softmax", "sinkhorn"] = "dual_softmax"
    repositioning: Literal["procrustes", "none", "oracle", "random"] = "procrustes"

    def __post_init__(self) -> None:
        if self.width % 12 or self.base_width % 4 or len(self.neighbour_limits) != 4:
            raise ValueError("width must be a multiple of 12, base_width of 4, and neighbour_limits are four")
        for name, kind in get_type_hints(PublishedLepardArchitecture).items():
            if get_origin(kind) is Literal and getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}")


type AnyArchitecture = (
    LepardArchitecture
    | DeformableArchitecture
    | PointDSCArchitecture
    | PublishedLepardArchitecture
    | PublishedPointDSCArchitecture
)
_ARCHITECTURES: dict[str, Any] = {kind.method: kind for kind in get_args(AnyArchitecture.__value__)}
METHODS = tuple(_ARCHITECTURES)


def make_architecture(method: str, settings: Mapping[str, Any]) -> Any:
    return _ARCHITECTURES[method](**{name: _sizes(value) for name, value in settings.items()})


@dataclass(frozen=True)
class Training:
    recipe: str
    pairs: int


@dataclass(frozen=True)
class ModelCard[Architecture: AnyArchitecture]:
    architecture: Architecture
    verdict: dict[str, float]  # the weight of each kind of evidence for a pose
    lineage: tuple[Training, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "method": self.architecture.method, **asdict(self)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> ModelCard:
        if fields["format_version"] != FORMAT_VERSION:
            raise ModelError(
                f"it has format version {fields['format_version']}, and this o3d-lepard reads version "
                f"{FORMAT_VERSION}; upgrade o3d-lepard"
            )
        if fields["method"] not in _ARCHITECTURES:
            raise ModelError(
                f"this o3d-lepard does not know its method {fields['method']}; upgrade o3d-lepard"
            )
        return cls(
            make_architecture(fields["method"], dict(fields["architecture"])),
            {name: float(weight) for name, weight in dict(fields["verdict"]).items()},
            tuple(Training(**step) for step in fields["lineage"]),
        )


def _sizes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_sizes, value))
    if not (isinstance(value, str | bool) or value > 0):
        raise ValueError(f"its architecture has a size of {value}")
    return value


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
                graphs = {name: archive.read(f"{name}.onnx") for name in card.architecture.graphs}
                return cls(card, archive.read(WEIGHTS), graphs)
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

    def require(self, method: str | None, path: Path, or_published: bool = False) -> None:
        own = self.card.architecture.method
        if method not in (None, own) and not (or_published and own == f"published-{method}"):
            raise ModelError(f"{path} is a {own} model, and a {method} one is needed here")

    def write(self, path: Path) -> None:
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            # A bare ZipInfo has a fixed date, so equal models are equal files.
            archive.writestr(zipfile.ZipInfo(_CARD), json.dumps(self.card.to_dict(), indent=2))
            archive.writestr(zipfile.ZipInfo(WEIGHTS), self.weights)
            for name, graph in self.graphs.items():
                archive.writestr(zipfile.ZipInfo(f"{name}.onnx"), graph, zipfile.ZIP_DEFLATED)
