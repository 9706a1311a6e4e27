"""A training run's settings, kept as TOML."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

from o3d_lepard.errors import InputError
from o3d_lepard.lightning_modules.scenes.pairs import SCENES
from o3d_lepard.lightning_modules.shapes.animations import SHAPES
from o3d_lepard.model_file import METHODS, make_architecture

_SHIPPED = Path(__file__).parent / "recipes"
_MATCHERS = {"fpfh", "lepard", "scattered"}
_MAY_BE_ZERO = {
    "weight_decay",
    "seed",
    "shuffle_pairs",
    "validation_pairs",
    "full_budget_share",
    "generated_share",
}
_MAY_BE_ZERO |= {"minutes", "momentum", "jitter", "warp_weight"}


@dataclass(frozen=True)
class Recipe:
    """The files in `recipes/` explain each field. The defaults stand in for those that a method lacks."""

    name: str
    method: str
    batch: int
    rate: float
    weight_decay: float
    seed: int
    save_every: int
    data: str = ""  # the folder that a run learns from
    minutes: float = 0.0  # a run's length, if not in pairs or epochs
    # The narrow networks'.
    pairs: int = 1
    warmup_pairs: int = 1
    decay_share: float = 1.0
    scenes: dict[str, float] = field(default_factory=dict)
    generated_share: float = 0.0
    shuffle_pairs: int = 0
    validation_pairs: int = 0
    validate_every: int = 1
    full_budget_share: float = 0.0
    repeats: int = 1
    variations: int = 1
    matchers: dict[str, float] = field(default_factory=dict)
    # The published ones'.
    architecture: dict[str, Any] = field(default_factory=dict)
    epochs: int = 1
    most_steps: int = 1 << 30
    rate_decay: float = 1.0
    momentum: float = 0.0
    jitter: float = 0.0
    match_radius: float = 1.0
    warp_weight: float = 0.0
    inlier_distance: float = 1.0
    descriptor: str = ""
    points: int = 1

    @property
    def is_published(self) -> bool:
        return self.method.startswith("published")

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(Recipe).items():
            value = getattr(self, name)
            if kind in (int, float) and not (isinstance(value, int | kind) and value >= 0):
                raise ValueError(
                    f"{name} must be {'a whole' if kind is int else 'a'} number that is not negative"
                )
            if kind in (int, float) and value == 0 and name not in _MAY_BE_ZERO:
                raise ValueError(f"{name} must be positive")
        for name, known in {
            "scenes": {*SCENES, *(SHAPES if self.method == "deformable" else ())},
            "matchers": _MATCHERS,
        }.items():
            if unknown := set(getattr(self, name)) - known:
                raise ValueError(f"unknown {name} {sorted(unknown)}; there are {sorted(known)}")
        if self.is_published:
            make_architecture(self.method, self.architecture)

    @classmethod
    def load(cls, name_or_path: str | Path = "lepard") -> Recipe:
        """A shipped recipe by name, or a TOML file, which needs only what differs from its method's."""
        shipped = {path.stem: path for path in _SHIPPED.glob("*.toml")}
        path = shipped.get(str(name_or_path), Path(name_or_path))
        if not path.is_file():
            raise InputError(f"{name_or_path} is neither a file nor one of the recipes {sorted(shipped)}")
        try:
            own = tomllib.loads(path.read_text("utf-8-sig"))
            if (method := own.get("method", "lepard")) not in METHODS:
                raise ValueError(f"method must be one of {', '.join(METHODS)}")
            default = tomllib.loads(shipped[method].read_text("utf-8"))
            if unknown := own.keys() - default.keys():
                raise ValueError(f"{method} has no setting {sorted(unknown)}")
            architecture = default.get("architecture", {}) | own.get("architecture", {})
            return cls(name=path.stem, **default | own | {"architecture": architecture})
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot use the recipe {path}: {error}") from error

    def rate_factor(self, pairs_seen: int, seconds: float = 0.0) -> float:
        """Warms up, holds, then falls linearly, so that a run can be lengthened until it starts to fall."""
        remaining = 1 - (seconds / (60 * self.minutes) if self.minutes else pairs_seen / self.pairs)
        return min((pairs_seen + self.batch) / self.warmup_pairs, 1, max(0.01, remaining / self.decay_share))
