"""Chooses among candidate poses, and says whether the choice can be trusted.

Each candidate scores a weighted sum of its evidence. The candidates then compete with each other, and with
"none of them" at a score of zero, in one softmax. So a pose needs both support and a lead over its rivals.
"""

from collections.abc import Mapping
from typing import NamedTuple

from scipy.special import softmax

from o3d_lepard.candidates import Candidates
from o3d_lepard.contact import measure_self_contact
from o3d_lepard.evidence import SLIDING_CONFIDENCE, TRUSTED_ABOVE, Candidate, score

FEATURELESS_CONFIDENCE = 0.1  # at most, where a whole cloud has no grip
_LEAST_RIVAL = 0.02  # in confidence

_SURE = "the matches support this pose well, and no other comes close"
_TIED = "two poses fit about equally well"
SLIDES = "the shape can slide or spin, like a plane, a ball or a pipe"
_WEAK = "no pose is well supported; the clouds may overlap too little"


class Verdict(NamedTuple):
    candidate: Candidate | None
    confidence: float
    trusted: bool
    reason: str
    rivals: tuple[Candidate, ...] = ()


def rank(candidates: Candidates, weights: Mapping[str, float]) -> list[Candidate]:
    """The allowed ones, the best eligible one first. Of those with one pose after ICP, the best stays."""
    kept: list[Candidate] = []
    for candidate in sorted(candidates.found, key=lambda c: (not c.eligible, -score(c, weights))):
        if candidates.allows(candidate.pose) and not any(candidates.agree(k, candidate.pose) for k in kept):
            kept.append(candidate)
    given = [own for own in candidates.found if own.given]
    return [own._replace(expected=any(candidates.agree(g, own.pose) for g in given)) for own in kept]


def judge(ranked: list[Candidate], weights: Mapping[str, float]) -> Verdict:
    *shares, none = softmax([*(score(candidate, weights) for candidate in ranked), 0.0]).tolist()
    # The matches favour one of two equal fits by chance. Of such twins the user's own pose is the answer.
    twins = [0, *(k for k in range(1, len(ranked)) if ranked[k].contact.fits_as_well_as(ranked[0].contact))]
    chosen = next((k for k in twins if ranked[k].expected), 0)
    best, confidence = ranked[chosen], sum(shares[k] for k in twins) / len(twins)
    rivals = tuple(
        own for k, own in enumerate(ranked) if k != chosen and (k in twins or shares[k] > _LEAST_RIVAL)
    )
    if best.contact.can_slide and none < 0.5:
        return Verdict(best, min(confidence, SLIDING_CONFIDENCE), False, SLIDES, rivals)
    if confidence > TRUSTED_ABOVE:
        return Verdict(best, confidence, True, _SURE, rivals)
    return Verdict(best, confidence, False, _TIED if rivals and 1 - confidence > 2 * none else _WEAK, rivals)


def explain_doubt(verdict: Verdict | None, candidates: Candidates) -> Verdict:
    """Looks beyond the candidates for the reason that none is trusted."""
    verdict = verdict or Verdict(None, 0.0, False, _WEAK)
    if any(measure_self_contact(sheet).can_slide for sheet in candidates.sheets):
        return verdict._replace(confidence=min(verdict.confidence, FEATURELESS_CONFIDENCE), reason=SLIDES)
    best_allowed = verdict.candidate.support if verdict.candidate else 0
    if any(c.support > 2 * best_allowed and not candidates.allows(c.pose) for c in candidates.found):
        return verdict._replace(reason="the pose that fits best is further from init than within allows")
    return verdict
