"""The narrow Lepard as a LightningModule."""

from __future__ import annotations

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import lightning
import safetensors.torch
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from o3d_lepard.errors import ModelError
from o3d_lepard.lightning_modules import metrics
from o3d_lepard.lightning_modules.examples import Batch
from o3d_lepard.lightning_modules.losses import PARTNER_GAP, match_loss
from o3d_lepard.lightning_modules.networks.estimation import apply_poses, propose_poses
from o3d_lepard.lightning_modules.networks.geometry import squared_distances, take
from o3d_lepard.lightning_modules.networks.lepard import Encoding, Lepard
from o3d_lepard.lightning_modules.networks.matching import Similarity, best_matches
from o3d_lepard.lightning_modules.optimiser import MuonWithAdamW
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.model_file import SHIPPED_MODEL, ModelCard, ModelFile, Training
from o3d_lepard.pyramid import Pyramid

_CHECKPOINT_KEY = "o3d_lepard"
_MATCHES = 192
_SEEDS = 24


class LepardModule(lightning.LightningModule):
    """Weights are random until loaded; `from_model` starts from trained ones. Lengths are coarse voxels."""

    def __init__(self, card: ModelCard, recipe: Recipe) -> None:
        super().__init__()
        self.network = Lepard(card.architecture)
        self.recipe = recipe
        self.pairs_seen = 0
        self._inherited_card = card
        self.inlier_ratio = metrics.InlierRatio(1.0)
        self.feature_match_recall = metrics.FeatureMatchRecall(1.0)
        self.registration_recall = metrics.RegistrationRecall(1.0)
        self.pose_error = metrics.PoseError()

    @classmethod
    def from_model(cls, recipe: Recipe, path: Path = SHIPPED_MODEL) -> LepardModule:
        model = ModelFile.read(path)
        module = cls(model.card, recipe)
        module.network.load_state_dict(safetensors.torch.load(model.weights))
        return module

    @classmethod
    def from_checkpoint(cls, path: Path) -> LepardModule:
        """Never runs code from the file."""
        if not path.is_file():
            raise ModelError(f"there is no checkpoint {path}")
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            own = checkpoint[_CHECKPOINT_KEY]
            module = cls(ModelCard.from_dict(own["card"]), Recipe(**own["recipe"]))
            module.load_state_dict(checkpoint["state_dict"])
            module.pairs_seen = own["pairs_seen"]
        except ModelError as error:
            raise ModelError(f"cannot use the checkpoint {path}: {error}") from error
        except (pickle.UnpicklingError, EOFError, OSError, LookupError, TypeError, RuntimeError) as error:
            raise ModelError(f"{path} is damaged, or is not an o3d-lepard checkpoint") from error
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
            optimiser, lambda _: self.recipe.rate_factor(self.pairs_seen)
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        first, clouds = self._match(batch)
        losses = {"first": match_loss(first, _true_gaps(batch, "coarse"), batch.coarse_valid)}
        # Recall comes from the first stage, so where a step is accumulated only its last batch goes on.
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            poses = _best_pose(first, batch)[1]
            second, middle = self.network.rematch(clouds, poses, batch.coarse_valid, batch.middle_valid)
            losses["second"] = match_loss(second, _true_gaps(batch, "coarse"), batch.coarse_valid) / 2
            losses["middle"] = match_loss(middle, _true_gaps(batch, "middle"), batch.middle_valid)
        self.log_dict({f"train/{name}_loss": loss for name, loss in losses.items()})
        loss = torch.stack(list(losses.values())).sum()
        if not loss.isfinite():
            raise FloatingPointError(
                f"the loss is {loss.item()} after {self.pairs_seen} pairs; try a lower rate"
            )
        self.pairs_seen += len(batch.pose) * self.trainer.world_size
        return loss

    def validation_step(self, batch: Batch) -> None:
        first, gaps = self._match(batch)[0], _true_gaps(batch, "coarse")
        matched, poses = _best_pose(first, batch)
        for k, (pose, truth) in enumerate(zip(poses, batch.pose, strict=True)):
            for metric in (self.inlier_ratio, self.feature_match_recall):
                metric.update(matched[0][k], matched[1][k], truth)
            nearest = gaps[k].amin(1)
            overlapping = batch.source.coarse[k, nearest <= nearest.min().clamp(min=PARTNER_GAP)]
            self.registration_recall.update(pose, truth, overlapping)
            self.pose_error.update(pose, truth)
        loss = match_loss(first, gaps, batch.coarse_valid)
        self.log("val/first_loss", loss, batch_size=len(poses), sync_dist=True, prog_bar=True)
        self.log("val/inlier_ratio", self.inlier_ratio)
        self.log("val/feature_match_recall", self.feature_match_recall)
        self.log("val/registration_recall", self.registration_recall, prog_bar=True)

    def on_validation_epoch_end(self) -> None:
        degrees, shift = self.pose_error.compute()
        self.log_dict({"val/rotation_error": degrees, "val/shift_error": shift}, sync_dist=True)
        self.pose_error.reset()

    def _match(self, batch: Batch) -> tuple[Similarity, list[Encoding]]:
        clouds = [self.network.encoder(batch.source), self.network.encoder(batch.target)]
        surfels, features = [c.coarse_surfels for c in clouds], [c.coarse_features for c in clouds]
        first, features = self.network.match(surfels, features, batch.coarse_valid)
        return first, [
            cloud._replace(coarse_features=own) for cloud, own in zip(clouds, features, strict=True)
        ]


def _true_gaps(batch: Batch, level: Literal["middle", "coarse"]) -> Tensor:
    """Squared, in the level's voxels, with the source at its true pose. Padding is far from everything."""
    source, target = getattr(batch.source, level), getattr(batch.target, level)
    source_valid, target_valid = getattr(batch, f"{level}_valid")
    voxel = batch.source.voxels[:, Pyramid._fields.index(level), None, None]
    source = torch.where(source_valid[..., None], apply_poses(source, batch.pose) / voxel, 1e3)
    return squared_distances(source, torch.where(target_valid[..., None], target / voxel, -1e3))


@torch.no_grad()
def _best_pose(similarity: Similarity, batch: Batch) -> tuple[tuple[Tensor, Tensor], Tensor]:
    rows, columns, confidence = (field[:, :_MATCHES] for field in best_matches(similarity))
    matched = take(batch.source.coarse, rows), take(batch.target.coarse, columns)
    seeds = torch.arange(0, min(rows.shape[1], 4 * _SEEDS), 4, device=rows.device)
    poses, support = propose_poses(*matched, confidence, seeds)
    return matched, poses[torch.arange(len(poses)), support.argmax(1)]
