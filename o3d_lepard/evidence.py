"""What speaks for a candidate pose. The formulas take NumPy's arrays, or torch's in a self-contained graph.

Where one needs a function, `xp` is the module that has it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from o3d_lepard.errors import ModelError

TRUSTED_ABOVE = 0.8  # above it, about 98% of generated poses are right
SLIDING_CONFIDENCE = 0.5  # at most, where the overlap has no grip: its outline places it about half the time
_BLUR = 0.08  # of a residual, in inlier distances, through the pose's own error
_WITNESSES = 5

# Lengths in sheet spacings.
CONTACT_SEARCH = 4.0
_TOUCH = 1.1
_FLUSH = 0.17
_HOVER = 0.7
_STRAIGHT_ABOVE = 0.8
_LEAST_GRIP = 0.002  # per touching point; a plane, a sphere and a cylinder stay below it


class Contact(NamedTuple):
    """Counts of points, on both surfaces together."""

    touching: Any
    flush: Any  # in the other surface's plane, and parallel to it
    crossing: Any  # touching it at a steep angle
    hovering: Any  # straight above it, but not on it
    grip: Any  # how many of them resist the motion that is resisted least

    @property
    def misfit(self) -> Any:
        return (self.crossing + self.hovering + 3) / (self.flush + 3)

    @property
    def can_slide(self) -> Any:
        return self.grip < _LEAST_GRIP * self.touching

    def fits_as_well_as(self, other: "Contact") -> Any:
        is_alike = (self.flush > 0.9 * other.flush) & (self.grip > 0.7 * other.grip)
        return is_alike & (self.misfit < 1.25 * other.misfit + 0.02)


class Context(NamedTuple):
    """What all of a pair's candidates share."""

    looks: Any = 0.0
    matched: Any = 0.0  # the confidence of all the matches, per look
    smaller: Any = 0.0  # the points on each surface
    larger: Any = 0.0


class Proposal(NamedTuple):
    pose: Any  # from the matches alone
    probes: Any  # source points at which it is compared with other poses


class Candidate(NamedTuple):
    """Poses are between the two centred surfaces."""

    proposal: Proposal
    pose: Any  # after a short ICP
    drift: Any  # from the one to the other, at the probes, in coarse voxels
    contact: Contact
    eligible: bool = True  # else it is there only to cast doubt on the others
    given: bool = False  # it started from the user's pose, and not from the matches
    expected: bool = False  # it agrees with one that did
    proposal_support: Any = 0.0  # the confidence of the matches that it explains, per look
    support: Any = 0.0
    lead: Any = 1.0  # its support over the best candidate's
    stretch: Any = 0.0  # how much wider its matches are spread in one cloud than in the other
    context: Context = Context()


def sheet_spacing(fine_voxel: Any, coarse_voxel: Any, xp: Any = np) -> Any:
    return xp.maximum(1.3 * fine_voxel, coarse_voxel / 3)


def contact_masks(squared_gaps: Any, heights: Any, cosines: Any) -> Contact:
    """Which probes count, from unsigned heights and cosines. `grip` marks those that it is measured on."""
    touching = squared_gaps < _TOUCH**2
    return Contact(
        touching,
        flush=touching & (heights < _FLUSH) & (cosines > 0.9),
        crossing=touching & (cosines < 0.6),
        hovering=(heights > _HOVER) & (squared_gaps - heights * heights < _STRAIGHT_ABOVE**2),
        grip=touching & (heights < 2.5 * _FLUSH) & (cosines > 0.8),
    )


def match_votes(confidence: Any, squared_misses: Any, distance: float) -> Any:
    return confidence * (1 - squared_misses / distance**2).clip(min=0)


def inlier_probabilities(misses: Any, by_network: Any, xp: Any = np) -> Any:
    """A match's fit to the pose, as far as the network believes in that pose; else the network's own view.

    The `misses` are in inlier distances.
    """
    fits = (1 + xp.tanh((1 - misses) / (2 * _BLUR))) / 2
    backed = by_network * fits
    belief = (np.sort(backed)[-_WITNESSES:] if xp is np else backed.topk(_WITNESSES).values).mean(-1)
    return belief[..., None] * fits + (1 - belief[..., None]) * by_network


def stretches(source: Any, target: Any, weights: Any, xp: Any = np) -> Any:
    """For each row of weights, how far the logarithms of the two ends' spreads differ."""
    shares = weights.clip(min=1e-9) / weights.clip(min=1e-9).sum(-1)[..., None]
    squares = [(shares @ (ends * ends)).sum(-1) for ends in (source, target)]
    floor = 1e-9 * (squares[0] + squares[1]).clip(min=1e-28)
    own, other = (
        xp.maximum(square - ((shares @ ends) ** 2).sum(-1), floor)
        for square, ends in zip(squares, (source, target), strict=True)
    )
    return abs(xp.log(own / other)) / 2


def evidence(candidate: Candidate, xp: Any = np) -> dict[str, Any]:
    stretch = xp.clip(candidate.stretch, 0.0, 0.2)
    own = {
        "constant": 1.0,
        "support": xp.log(candidate.support + 0.3),
        "proposal_support": xp.log(candidate.proposal_support + 0.3),
        "lead": xp.log(candidate.lead + 0.1),
        "drift": xp.log(candidate.drift + 0.2),
        "stretch": stretch,
        "sure_stretch": 5 * stretch * stretch * (candidate.support + 0.3) ** 0.5,
        **{name: xp.log(count + 3) for name, count in candidate.contact._asdict().items()},
        **{name: xp.log(count + 1) for name, count in candidate.context._asdict().items()},
    }
    return own | {f"given_{name}": candidate.given * own[name] for name in ("constant", "lead", "drift")}


def score(candidate: Candidate, weights: Mapping[str, float], xp: Any = np) -> Any:
    known = evidence(candidate, xp)
    if unknown := weights.keys() - known.keys():
        raise ModelError(f"the model's verdict needs {sorted(unknown)}; upgrade o3d-lepard")
    return sum(weight * known[name] for name, weight in weights.items())
