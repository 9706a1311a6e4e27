"""The narrow Lepard as a LightningModule."""

from typing import Literal

import torch
from torch import Tensor

from o3d_lepard.lightning_modules import metrics
from o3d_lepard.lightning_modules.examples import Batch
from o3d_lepard.lightning_modules.losses import PARTNER_GAP, match_loss
from o3d_lepard.lightning_modules.networks.estimation import apply_poses, propose_poses
from o3d_lepard.lightning_modules.networks.geometry import squared_distances, take
from o3d_lepard.lightning_modules.networks.lepard import Encoding, Lepard
from o3d_lepard.lightning_modules.networks.matching import Similarity, best_matches
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.recipe_module import RecipeModule
from o3d_lepard.matches import LEPARD_MATCHES
from o3d_lepard.model_file import SHIPPED_LEPARD, LepardArchitecture, ModelCard
from o3d_lepard.pyramid import Pyramid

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
        first, clouds = self._match(batch)
        losses = {"first": match_loss(first, _true_gaps(batch, "coarse"), batch.coarse_valid)}
        # Recall comes from the first stage, so the second counts less, and sees only a step's last batch.
        if (batch_idx + 1) % (accumulated := self.trainer.accumulate_grad_batches) == 0:
            weight = min(1, accumulated / 3)
            poses = _best_pose(first, batch)[1]
            second, middle = self.network.rematch(clouds, poses, batch.coarse_valid, batch.middle_valid)
            losses["second"] = (
                weight / 2 * match_loss(second, _true_gaps(batch, "coarse"), batch.coarse_valid)
            )
            losses["middle"] = weight * match_loss(middle, _true_gaps(batch, "middle"), batch.middle_valid)
        return self.total_loss(losses, len(batch.pose))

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
    rows, columns, confidence = (field[:, :LEPARD_MATCHES] for field in best_matches(similarity))
    matched = take(batch.source.coarse, rows), take(batch.target.coarse, columns)
    seeds = torch.arange(0, min(rows.shape[1], 4 * _SEEDS), 4, device=rows.device)
    poses, support = propose_poses(*matched, confidence, seeds)
    return matched, poses[torch.arange(len(poses)), support.argmax(1)]
