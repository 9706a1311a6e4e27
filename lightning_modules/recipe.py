"""A training run's settings, kept as TOML."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_type_hints

from o3d_lepard.errors import InputError
from o3d_lepard.lightning_modules.scenes.pairs import SCENES

_SHIPPED = Path(__file__).parent / "recipes"
_MATCHERS = {"fpfh", "lepard", "scattered"}
_POSITIVE = (
    "pairs",
    "batch",
    "rate",
    "warmup_pairs",
    "decay_share",
    "validate_every",
    "save_every",
    "variations",
)


@dataclass(frozen=True)
class Recipe:
    """The files in `recipes/` explain each field."""

    name: str
    method: str
    pairs: int
    batch: int
    rate: float
    warmup_pairs: int
    decay_share: float
    weight_decay: float
    seed: int
    scenes: dict[str, float]
    shuffle_pairs: int
    validation_pairs: int
    validate_every: int
    save_every: int
    # Lepard's alone.
    full_budget_share: float = 0.0
    # PointDSC's alone.
    variations: int = 1
    matchers: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(Recipe).items():
            value = getattr(self, name)
            if kind in (int, float) and not (isinstance(value, int | kind) and value >= 0):
                raise ValueError(
                    f"{name} must be {'a whole' if kind is int else 'a'} number that is not negative"
                )
        for name, known in {"scenes": set(SCENES), "matchers": _MATCHERS}.items():
            if unknown := set(getattr(self, name)) - known:
                raise ValueError(f"unknown {name} {sorted(unknown)}; there are {sorted(known)}")
        for name in _POSITIVE:
            if getattr(self, name) == 0:
                raise ValueError(f"{name} must be positive")

    @classmethod
    def load(cls, name_or_path: str | Path = "lepard") -> Recipe:
        """A shipped recipe by name, or a TOML file, which needs only what differs from its method's."""
        shipped = {path.stem: path for path in _SHIPPED.glob("*.toml")}
        path = shipped.get(str(name_or_path), Path(name_or_path))
        if not path.is_file():
            raise InputError(f"{name_or_path} is neither a file nor one of the recipes {sorted(shipped)}")
        try:
            own = tomllib.loads(path.read_text("utf-8-sig"))
            if (method := own.get("method", "lepard")) not in shipped:
                raise ValueError(f"method must be one of {sorted(shipped)}")
            default = tomllib.loads(shipped[method].read_text("utf-8"))
            if unknown := own.keys() - default.keys():
                raise ValueError(f"{method} has no setting {sorted(unknown)}")
            return cls(name=path.stem, **default | own)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot use the recipe {path}: {error}") from error

    def rate_factor(self, pairs_seen: int) -> float:
        """Warms up, holds, then falls linearly, so that a run can be lengthened until it starts to fall."""
        remaining = 1 - pairs_seen / self.pairs
        return min((pairs_seen + self.batch) / self.warmup_pairs, 1, max(0.01, remaining / self.decay_share))
