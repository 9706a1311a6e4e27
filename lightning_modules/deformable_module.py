"""The narrow Lepard for shapes that bend, as a LightningModule."""

import torch
from torch import Tensor

from o3d_lepard.lightning_modules import metrics
from o3d_lepard.lightning_modules.examples import Batch, Level, true_gaps
from o3d_lepard.lightning_modules.losses import PARTNER_GAP, match_loss, region_loss
from o3d_lepard.lightning_modules.networks import warping
from o3d_lepard.lightning_modules.networks.deformable import DeformableLepard
from o3d_lepard.lightning_modules.networks.estimation import apply_poses
from o3d_lepard.lightning_modules.networks.matching import Similarity, best_matches, matched_points
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.recipe_module import RecipeModule
from o3d_lepard.matches import REMATCHES
from o3d_lepard.model_file import SHIPPED_DEFORMABLE, DeformableArchitecture, ModelCard

_RIGHT_WITHIN = 0.75  # about 4DMatch's 4 cm, on a person


class DeformableModule(RecipeModule):
    """Matches, warps the source by its matches, and matches again, twice. Lengths are coarse voxels."""

    shipped = SHIPPED_DEFORMABLE
    network: DeformableLepard

    def __init__(self, card: ModelCard[DeformableArchitecture], recipe: Recipe) -> None:
        super().__init__(card, recipe)
        self.network = DeformableLepard(card.architecture)
        self.nfmr = metrics.NonRigidMatchRecall(_RIGHT_WITHIN)
        self.inlier_ratio = metrics.InlierRatio(_RIGHT_WITHIN)
        self.flow = metrics.FlowScores(_RIGHT_WITHIN / 0.04)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # The first stage decides which limb is which, so the later ones see only a step's last batch.
        weight = self.ends_step(batch_idx) * max(1, self.trainer.accumulate_grad_batches / 3)
        losses = self._stages(batch, weight)[0]
        return self.total_loss(losses, len(batch.pose))

    def validation_step(self, batch: Batch) -> None:
        losses, last = self._stages(batch)
        rows, columns, _ = (field[0, : batch.middle_valid[0].sum()] for field in best_matches(last, 1))
        start, truth = apply_poses(batch.source.middle, batch.pose)[0], batch.middle_places[0]
        ends, nearest = batch.target.middle[0, columns], true_gaps(batch, "middle")[0].amin(1)
        seen = nearest <= nearest.min().clamp(min=PARTNER_GAP)
        self.nfmr.update(start[rows], ends, start[seen], truth[seen])
        self.inlier_ratio.update(truth[rows], ends, torch.eye(4, device=self.device))
        warped = _warped(last, batch, "middle", batch.source.middle)[0]
        self.flow.update(start[seen], warped[seen], truth[seen])
        self.log("val/first_loss", losses["first"], batch_size=1, sync_dist=True)
        self.log("val/nfmr", self.nfmr, prog_bar=True)
        self.log("val/inlier_ratio", self.inlier_ratio)

    def on_validation_epoch_end(self) -> None:
        names = "val/end_point_error", "val/strict_accuracy", "val/relaxed_accuracy"
        self.log_dict(dict(zip(names, self.flow.compute(), strict=True)), sync_dist=True)
        self.flow.reset()

    def _stages(self, batch: Batch, rematch_weight: float = 1.0) -> tuple[dict[str, Tensor], Similarity]:
        """The losses, and the last similarity."""
        gaps = true_gaps(batch, "coarse")
        last, clouds = self.network.encode_and_match(
            batch.source, batch.target, batch.coarse_valid, batch.middle_valid
        )
        losses = {"first": match_loss(last, gaps, batch.coarse_valid)}
        for side, cloud, regions in zip(("source", "target"), clouds, batch.regions, strict=True):
            losses[f"{side}_region"] = region_loss(self.network.region_head(cloud.coarse_features), regions)
        if not rematch_weight:
            return losses, last
        middle_gaps = true_gaps(batch, "middle")
        for stage in range(REMATCHES):
            placed = _warped(last, batch, "middle" if stage else "coarse", batch.source.coarse)
            coarse, last = self.network.rematch(clouds, placed, batch.coarse_valid, batch.middle_valid)
            losses[f"coarse_{stage}"] = match_loss(coarse, gaps, batch.coarse_valid) * rematch_weight / 4
            losses[f"middle_{stage}"] = match_loss(last, middle_gaps, batch.middle_valid) * rematch_weight / 2
        return losses, last


@torch.no_grad()
def _warped(similarity: Similarity, batch: Batch, level: Level, points: Tensor) -> Tensor:
    ends = getattr(batch.source, level), getattr(batch.target, level)
    with torch.autocast(points.device.type, enabled=False):
        return warping.warp(*matched_points(similarity, *ends, None, 2 if level == "coarse" else 1), points)
