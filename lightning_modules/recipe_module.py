"""What the LightningModules share: a model's card and lineage, its checkpoints and its optimiser."""

from __future__ import annotations

import math
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import lightning
import numpy as np
import safetensors.torch
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from o3d_lepard.errors import ModelError
from o3d_lepard.evaluation.pickles import read_arrays
from o3d_lepard.lightning_modules.metrics import InlierScores
from o3d_lepard.lightning_modules.optimiser import MuonWithAdamW
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.model_file import (
    SHIPPED_POINTDSC,
    AnyArchitecture,
    DeformableArchitecture,
    LepardArchitecture,
    ModelCard,
    ModelFile,
    Training,
)

_CHECKPOINT_KEY = "o3d_lepard"
_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType, _SCALAR]
_NUMPY_NUMBERS.append((_SCALAR, "numpy.core.multiarray.scalar"))


def read_tensors(path: Path) -> Any:
    """What `torch.save` wrote, if that is only tensors and plain values. Never runs code from the file."""
    if not path.is_file():
        raise ModelError(f"there is no checkpoint {path}")
    try:
        if not zipfile.is_zipfile(path):
            return apply_to_collection(read_arrays(path), np.ndarray, torch.from_numpy)
        # A checkpoint's best loss may be a NumPy number.
        with torch.serialization.safe_globals(_NUMPY_NUMBERS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        EOFError,
        OSError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
    ) as error:
        raise ModelError(f"{path} is damaged, or is not a checkpoint of plain tensors") from error


def published_card(architecture: AnyArchitecture) -> ModelCard:
    """A published network takes PointDSC's verdict, which knows nothing of the matcher's confidences."""
    verdict = dict(ModelFile.read(SHIPPED_POINTDSC).card.verdict)
    if architecture.method == "published-lepard":
        # Repositioned matches confirm any pose, so every candidate counts as their favourite.
        verdict["constant"] += verdict.pop("lead") * math.log(1.1)
        verdict = {name: weight for name, weight in verdict.items() if name not in ("stretch", "given_lead")}
    return ModelCard(architecture, verdict, ())


class RecipeModule(lightning.LightningModule):
    """Weights are random until loaded; `from_model` starts from trained ones."""

    shipped: ClassVar[Path]
    network: nn.Module
    seconds = 0.0  # of training so far, where the run's length is a time

    def __init__(self, card: ModelCard, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.pairs_seen, self._inherited_card = recipe, 0, card

    @classmethod
    def from_model(cls, recipe: Recipe, path: Path | None = None) -> Self:
        """By default from the shipped model. A deformable Lepard may start from a rigid one."""
        model = ModelFile.read(path := path or cls.shipped)
        rigid = model.card.architecture
        if extends := recipe.method == "deformable" and type(rigid) is LepardArchitecture:
            model = replace(
                model, card=replace(model.card, architecture=DeformableArchitecture(**vars(rigid)))
            )
        model.require(recipe.method, path)
        module = cls(model.card, recipe)
        module.network.load_state_dict(safetensors.torch.load(model.weights), strict=not extends)
        return module

    @staticmethod
    def from_checkpoint(path: Path, by_method: Mapping[str, type[RecipeModule]]) -> RecipeModule:
        checkpoint = read_tensors(path)
        try:
            own = checkpoint[_CHECKPOINT_KEY]
            card, recipe = ModelCard.from_dict(own["card"]), Recipe(**own["recipe"])
            module = by_method[recipe.method](card, recipe)
            module.load_state_dict(checkpoint["state_dict"])
            module.pairs_seen = own["pairs_seen"]
        except ModelError as error:
            raise ModelError(f"cannot use the checkpoint {path}: {error}") from error
        except (LookupError, TypeError, RuntimeError) as error:
            raise ModelError(f"{path} is not an o3d-lepard checkpoint") from error
        return module

    @property
    def card(self) -> ModelCard:
        """With this run in its lineage."""
        this_run = (Training(self.recipe.name, self.pairs_seen),) if self.pairs_seen else ()
        return replace(self._inherited_card, lineage=self._inherited_card.lineage + this_run)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        card, recipe = self._inherited_card.to_dict(), vars(self.recipe)
        checkpoint[_CHECKPOINT_KEY] = {"card": card, "recipe": recipe, "pairs_seen": self.pairs_seen}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._inherited_card = ModelCard.from_dict(checkpoint[_CHECKPOINT_KEY]["card"])
        self.pairs_seen = checkpoint[_CHECKPOINT_KEY]["pairs_seen"]

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimiser = MuonWithAdamW(self.network.parameters(), self.recipe.rate, self.recipe.weight_decay)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda _: self.recipe.rate_factor(self.pairs_seen, self.seconds)
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def log_inlier_scores(self, scores: InlierScores) -> None:
        names = "val/inlier_precision", "val/inlier_recall", "val/inlier_f1"
        self.log_dict(dict(zip(names, scores.compute(), strict=True)), sync_dist=True)
        scores.reset()

    def ends_step(self, batch_idx: int) -> bool:
        return (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0

    def total_loss(self, losses: dict[str, Tensor], pairs: int) -> Tensor:
        """Logs a training step's losses, and counts its pairs."""
        self.log_dict({f"train/{name}_loss": loss for name, loss in losses.items()})
        loss = torch.stack(list(losses.values())).sum()
        if not loss.isfinite():
            raise FloatingPointError(
                f"the loss is {loss.item()} after {self.pairs_seen} pairs; try a lower rate"
            )
        self.pairs_seen += pairs * self.trainer.world_size
        return loss
