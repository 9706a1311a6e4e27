"""Lepard on prepared clouds, and the self-contained matcher for shapes that bend."""

from typing import NamedTuple

from torch import Tensor, nn

from o3d_lepard.exports.standalone.preparation import Prepared, prepare
from o3d_lepard.lightning_modules.networks import warping
from o3d_lepard.lightning_modules.networks.lepard import Encoding, Lepard
from o3d_lepard.lightning_modules.networks.matching import Masks, Similarity, matched_points
from o3d_lepard.matches import REMATCHES
from o3d_lepard.model_file import ModelCard


class Matched(NamedTuple):
    source: Tensor
    target: Tensor
    confidence: Tensor


class GivenMatches(NamedTuple):
    source_matches: Tensor
    target_matches: Tensor
    match_confidences: Tensor


def first_look(lepard: Lepard, prepared: Prepared) -> tuple[Similarity, list[Encoding]]:
    """As `Lepard.encode_and_match`, with all the clouds encoded in one batch."""
    encoded = lepard.encoder(prepared.pyramid, (prepared.levels[1].valid, prepared.levels[2].valid))
    clouds = [Encoding(*own) for own in zip(*(field.chunk(2) for field in encoded), strict=True)]
    return lepard.match_encodings(clouds, _masks(prepared, 2))


def as_given(matches: Matched, prepared: Prepared) -> GivenMatches:
    (here, there), unit = prepared.centres[:, None].chunk(2), prepared.unit[:, None, None]
    confidence = matches.confidence * prepared.is_usable.float()[:, None]
    return GivenMatches(matches.source * unit + here, matches.target * unit + there, confidence)


class DeformableMatcher(nn.Module):
    def __init__(self, lepard: Lepard, card: ModelCard) -> None:
        super().__init__()
        self.lepard, self.budgets = lepard, card.architecture.budgets

    def forward(self, source: Tensor, target: Tensor) -> GivenMatches:
        prepared = prepare(source, target, self.budgets)
        coarse, middle = prepared.pyramid.coarse.chunk(2), prepared.pyramid.middle.chunk(2)
        similarity, clouds = first_look(self.lepard, prepared)
        matches = matched_points(similarity, coarse[0], coarse[1], None)
        for _ in range(REMATCHES):
            placed = warping.warp(*matches, coarse[0])
            similarity = self.lepard.rematch(clouds, placed, _masks(prepared, 2), _masks(prepared, 1))[1]
            matches = matched_points(similarity, middle[0], middle[1], None, per_point=1)
        return as_given(Matched(*matches[:2], warping.locally_consistent(*matches)), prepared)


def _masks(prepared: Prepared, level: int) -> Masks:
    source, target = prepared.levels[level].valid.chunk(2)
    return source, target
