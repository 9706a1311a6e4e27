"""The two published networks as LightningModules, trained as in their papers."""

from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from o3d_lepard.evaluation.measures import inlier_ratio
from o3d_lepard.lightning_modules import metrics
from o3d_lepard.lightning_modules.losses import inlier_loss, spectral_loss
from o3d_lepard.lightning_modules.networks.estimation import spatial_consistency
from o3d_lepard.lightning_modules.networks.pointdsc import PointDSC
from o3d_lepard.lightning_modules.networks.published_lepard import Matching, PublishedLepard
from o3d_lepard.lightning_modules.networks.spectral import estimate_published
from o3d_lepard.lightning_modules.paper_data import Correspondences, PyramidBatch
from o3d_lepard.lightning_modules.published_losses import stage_losses
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.recipe_module import RecipeModule, published_card
from o3d_lepard.model_file import ModelCard, make_architecture
from o3d_lepard.radius_pyramid import select_matches


class PublishedModule(RecipeModule):
    best_by: ClassVar[
        tuple[str, str]
    ]  # the validation measure that picks the checkpoint to keep, and its mode

    @classmethod
    def from_model(cls, recipe: Recipe, path: Path | None = None) -> Self:
        """By default from random weights."""
        if path:
            return super().from_model(recipe, path)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(recipe.seed)
            return cls(published_card(make_architecture(recipe.method, recipe.architecture)), recipe)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimiser = self._optimiser()
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, self.recipe.rate_decay)
        return {"optimizer": optimiser, "lr_scheduler": schedule}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The papers skip a step whose gradient is not finite."""
        gradients = [own.grad for own in self.parameters() if own.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            optimizer.zero_grad()

    def _optimiser(self) -> torch.optim.Optimizer:
        raise NotImplementedError


class PublishedLepardModule(PublishedModule):
    best_by = "val/loss", "min"
    network: PublishedLepard

    def __init__(self, card: ModelCard, recipe: Recipe) -> None:
        super().__init__(card, recipe)
        self.network = PublishedLepard(card.architecture)

    def training_step(self, batch: PyramidBatch) -> Tensor:
        return self.total_loss(
            self._losses(batch, self.network(batch.pyramid, batch.poses)), len(batch.poses)
        )

    def validation_step(self, batch: PyramidBatch) -> None:
        found, settings, ratios = self.network(batch.pyramid, batch.poses), self.network.settings, []
        for matching, truth in zip(found, batch.truths, strict=True):
            confidence = matching.stages[-1].confidence.cpu().numpy()
            rows, columns = select_matches(confidence, settings.least_confidence, settings.mutual).T
            places, target = truth.places.cpu().numpy()[rows], matching.target.cpu().numpy()[columns]
            ratios.append(inlier_ratio(places, target, self.recipe.inlier_distance))
        values = {
            "val/loss": sum(self._losses(batch, found).values()),
            "val/inlier_ratio": float(np.mean(ratios)),
        }
        self.log_dict(values, batch_size=len(found), sync_dist=True, prog_bar=True)

    def _losses(self, batch: PyramidBatch, found: list[Matching]) -> dict[str, Tensor]:
        stages = stage_losses(found, batch.truths, self.network.settings.matching == "sinkhorn")
        losses = {"focal": torch.stack([stage.focal for stage in stages]).sum()}
        if self.recipe.warp_weight:
            losses["warp"] = self.recipe.warp_weight * torch.stack([stage.warp for stage in stages]).sum()
        return losses

    def _optimiser(self) -> torch.optim.Optimizer:
        recipe = self.recipe
        return torch.optim.SGD(
            self.parameters(), recipe.rate, recipe.momentum, weight_decay=recipe.weight_decay
        )


class PublishedPointDSCModule(PublishedModule):
    best_by = "val/registration_recall", "max"
    network: PointDSC

    def __init__(self, card: ModelCard, recipe: Recipe) -> None:
        super().__init__(card, recipe)
        self.settings = card.architecture
        self.network = PointDSC(self.settings.width, self.settings.blocks)
        self.inlier_scores = metrics.InlierScores()
        self.registration_recall = metrics.RegistrationRecall(2 * self.settings.inlier_distance)

    def training_step(self, batch: Correspondences) -> Tensor:
        return self.total_loss(self._losses(batch), len(batch.labels))

    def validation_step(self, batch: Correspondences) -> None:
        (poses, _), kept = estimate_published(self.network, batch.source, batch.target, self.settings)
        for k, true in enumerate(batch.labels.bool()):
            self.inlier_scores.update(kept[k], true)
            self.registration_recall.update(poses[k, 0], batch.pose[k], batch.source[k, true | ~true.any()])
        self.log("val/loss", sum(self._losses(batch).values()), batch_size=len(poses), sync_dist=True)
        self.log("val/registration_recall", self.registration_recall, prog_bar=True)

    def on_validation_epoch_end(self) -> None:
        self.log_inlier_scores(self.inlier_scores)

    def _losses(self, batch: Correspondences) -> dict[str, Tensor]:
        consistency = spatial_consistency(batch.source, batch.target, self.settings.consistency_distance)
        features, logits = self.network(batch.source, batch.target, consistency)
        return {
            "inlier": inlier_loss(logits, batch.labels),
            "spectral": spectral_loss(self.network.similarity(features), batch.labels),
        }

    def _optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.recipe.rate, weight_decay=self.recipe.weight_decay)
