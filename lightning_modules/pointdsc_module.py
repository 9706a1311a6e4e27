"""The narrow PointDSC as a LightningModule."""

import torch
from torch import Tensor

from o3d_lepard.lightning_modules import metrics
from o3d_lepard.lightning_modules.losses import inlier_loss, spectral_loss
from o3d_lepard.lightning_modules.match_sets import MatchBatch
from o3d_lepard.lightning_modules.networks.estimation import squared_residuals
from o3d_lepard.lightning_modules.networks.narrow_pointdsc import NarrowPointDSC
from o3d_lepard.lightning_modules.networks.spectral import estimate_narrow
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.recipe_module import RecipeModule
from o3d_lepard.model_file import SHIPPED_POINTDSC, ModelCard, PointDSCArchitecture


class PointDSCModule(RecipeModule):
    """Lengths are inlier distances."""

    shipped = SHIPPED_POINTDSC
    network: NarrowPointDSC

    def __init__(self, card: ModelCard[PointDSCArchitecture], recipe: Recipe) -> None:
        super().__init__(card, recipe)
        self.network = NarrowPointDSC(card.architecture)
        self.inlier_scores = metrics.InlierScores()
        self.registration_recall = metrics.RegistrationRecall(2.0)

    def training_step(self, batch: MatchBatch) -> Tensor:
        return self.total_loss(self._losses(batch), len(batch.labels))

    def validation_step(self, batch: MatchBatch) -> None:
        source, target = batch.graph[:2]
        poses = estimate_narrow(self.network, batch.graph).poses[:, :1]
        kept = squared_residuals(source, target, poses)[:, 0] < 1
        for k, true in enumerate(batch.labels.bool()):
            self.inlier_scores.update(kept[k], true)
            self.registration_recall.update(poses[k, 0], batch.pose[k], source[k, true | ~true.any()])
        losses = {f"val/{name}_loss": loss for name, loss in self._losses(batch).items()}
        self.log_dict(losses, batch_size=len(poses), sync_dist=True)
        self.log("val/registration_recall", self.registration_recall, prog_bar=True)

    def on_validation_epoch_end(self) -> None:
        self.log_inlier_scores(self.inlier_scores)

    def _losses(self, batch: MatchBatch) -> dict[str, Tensor]:
        found = self.network(batch.graph)
        labels = batch.labels.gather(1, found.rows)
        # Sets with few inliers are the ones that fail, and would otherwise hardly count.
        weight = (labels.mean() + 0.02).rsqrt()
        with torch.autocast(self.device.type, enabled=False):
            similarity = self.network.similarity(found.features)
        return {
            "local": inlier_loss(found.local_logits, batch.labels, balanced=True),
            "inlier": weight * inlier_loss(found.logits, labels),
            "spectral": spectral_loss(similarity, labels, balanced=True),
        }
