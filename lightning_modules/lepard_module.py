"""The narrow Lepard as a LightningModule."""

import torch
from torch import Tensor

from o3d_lepard.lightning_modules import metrics
from o3d_lepard.lightning_modules.examples import Batch, true_gaps
from o3d_lepard.lightning_modules.losses import PARTNER_GAP, match_loss
from o3d_lepard.lightning_modules.networks.estimation import apply_poses, propose_poses
from o3d_lepard.lightning_modules.networks.lepard import Lepard
from o3d_lepard.lightning_modules.networks.matching import Similarity, matched_points
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.recipe_module import RecipeModule
from o3d_lepard.matches import LEPARD_MATCHES
from o3d_lepard.model_file import SHIPPED_LEPARD, LepardArchitecture, ModelCard

_SEEDS = 24


class LepardModule(RecipeModule):
    """Lengths are coarse voxels."""

    shipped = SHIPPED_LEPARD
    network: Lepard

    def __init__(self, card: ModelCard[LepardArchitecture], recipe: Recipe) -> None:
        super().__init__(card, recipe)
        self.network = Lepard(card.architecture)
        self.inlier_ratio = metrics.InlierRatio(1.0)
        self.feature_match_recall = metrics.FeatureMatchRecall(1.0)
        self.registration_recall = metrics.RegistrationRecall(1.0)
        self.pose_error = metrics.PoseError()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        first, clouds = self.network.encode_and_match(batch.source, batch.target, batch.coarse_valid)
        losses = {"first": match_loss(first, true_gaps(batch, "coarse"), batch.coarse_valid)}
        # Recall comes from the first stage, so the second counts less, and sees only a step's last batch.
        if self.ends_step(batch_idx):
            weight = min(1, self.trainer.accumulate_grad_batches / 3)
            placed = apply_poses(batch.source.coarse, _best_pose(first, batch)[1])
            second, middle = self.network.rematch(clouds, placed, batch.coarse_valid, batch.middle_valid)
            losses["second"] = weight / 2 * match_loss(second, true_gaps(batch, "coarse"), batch.coarse_valid)
            losses["middle"] = weight * match_loss(middle, true_gaps(batch, "middle"), batch.middle_valid)
        return self.total_loss(losses, len(batch.pose))

    def validation_step(self, batch: Batch) -> None:
        first, gaps = (
            self.network.encode_and_match(batch.source, batch.target, batch.coarse_valid)[0],
            true_gaps(batch, "coarse"),
        )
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


@torch.no_grad()
def _best_pose(similarity: Similarity, batch: Batch) -> tuple[list[Tensor], Tensor]:
    *matched, confidence = matched_points(
        similarity, batch.source.coarse, batch.target.coarse, LEPARD_MATCHES
    )
    seeds = torch.arange(0, min(confidence.shape[1], 4 * _SEEDS), 4, device=confidence.device)
    poses, support = propose_poses(matched[0], matched[1], confidence, seeds)
    return matched, poses[torch.arange(len(poses)), support.argmax(1)]
