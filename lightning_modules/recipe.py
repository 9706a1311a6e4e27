"""A training run's settings, kept as TOML."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import get_type_hints

from o3d_lepard.errors import InputError
from o3d_lepard.lightning_modules.scenes.pairs import SCENES

_SHIPPED = Path(__file__).parent / "recipes"


@dataclass(frozen=True)
class Recipe:
    """`recipes/lepard.toml` explains each field."""

    name: str
    pairs: int
    batch: int
    rate: float
    warmup_pairs: int
    decay_share: float
    weight_decay: float
    seed: int
    scenes: dict[str, float]
    full_budget_share: float
    shuffle_pairs: int
    validation_pairs: int
    validate_every: int
    save_every: int

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(Recipe).items():
            value = getattr(self, name)
            if kind in (int, float) and not (isinstance(value, int | kind) and value >= 0):
                raise ValueError(
                    f"{name} must be {'a whole' if kind is int else 'a'} number that is not negative"
                )
        if unknown := set(self.scenes) - set(SCENES):
            raise ValueError(f"unknown scenes {sorted(unknown)}; there are {sorted(SCENES)}")
        for name in ("pairs", "batch", "rate", "warmup_pairs", "decay_share", "validate_every", "save_every"):
            if getattr(self, name) == 0:
                raise ValueError(f"{name} must be positive")

    @classmethod
    def load(cls, name_or_path: str | Path = "lepard") -> Recipe:
        """A shipped recipe by name, or a TOML file, which needs only what differs from `lepard`."""
        shipped = {path.stem: path for path in _SHIPPED.glob("*.toml")}
        path = shipped.get(str(name_or_path), Path(name_or_path))
        if not path.is_file():
            raise InputError(f"{name_or_path} is neither a file nor one of the recipes {sorted(shipped)}")
        try:
            default, own = (tomllib.loads(p.read_text("utf-8-sig")) for p in (shipped["lepard"], path))
            return cls(name=path.stem, **default | own)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot use the recipe {path}: {error}") from error

    def rate_factor(self, pairs_seen: int) -> float:
        """Warms up, holds, then falls linearly, so that a run can be lengthened until it starts to fall."""
        remaining = 1 - pairs_seen / self.pairs
        return min((pairs_seen + self.batch) / self.warmup_pairs, 1, max(0.01, remaining / self.decay_share))
