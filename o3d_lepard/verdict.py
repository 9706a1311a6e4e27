"""Chooses among candidate poses, and says whether the choice can be trusted.

Each candidate scores a weighted sum of its evidence. The candidates then compete with each other, and with
"none of them" at a score of zero, in one softmax. So a pose needs both support and a lead over its rivals.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from o3d_lepard.candidates import Candidate, Candidates
from o3d_lepard.errors import ModelError

TRUSTED_ABOVE = 0.9
_LEAST_GRIP = 0.002  # per touching point; a plane, a sphere and a cylinder stay below it


class Verdict(NamedTuple):
    candidate: Candidate | None
    confidence: float
    trusted: bool
    reason: str


NO_POSE = Verdict(None, 0.0, False, "the matches give no pose; the clouds may overlap too little")
MISMATCHED = Verdict(None, 0.0, False, "one cloud is tiny beside the other; are they in the same unit?")


def evidence(candidate: Candidate) -> dict[str, float]:
    return {
        "constant": 1.0,
        "support": np.log(candidate.support + 0.3),
        "proposal_support": np.log(candidate.proposal_support + 0.3),
        "lead": np.log(candidate.lead + 0.1),
        "drift": np.log(candidate.drift + 0.2),
        **{name: np.log(count + 3) for name, count in candidate.contact._asdict().items()},
    }


def rank(candidates: Candidates, weights: Mapping[str, float]) -> list[Candidate]:
    """The best eligible one first. Of those that ICP has led to one pose, only the best stays."""
    kept: list[Candidate] = []
    for candidate in sorted(candidates.found, key=lambda c: (not c.eligible, -_score(c, weights))):
        if not any(candidates.agree(better, candidate.pose) for better in kept):
            kept.append(candidate)
    return kept


def judge(ranked: list[Candidate], weights: Mapping[str, float]) -> Verdict:
    best = ranked[0]
    confidence, *rivals, none = softmax([*(_score(candidate, weights) for candidate in ranked), 0.0]).tolist()
    if (
        best.contact.touching
        and best.contact.grip < _LEAST_GRIP * best.contact.touching
        and confidence > none
    ):
        return Verdict(
            best, min(confidence, 0.5), False, "the overlap can slide or spin, like a plane or a pipe"
        )
    if confidence > TRUSTED_ABOVE:
        return Verdict(best, confidence, True, "the matches support this pose well, and no other comes close")
    if sum(rivals) > none:
        return Verdict(best, confidence, False, "another pose fits about as well")
    return Verdict(best, confidence, False, "no pose is well supported; the clouds may overlap too little")


def _score(candidate: Candidate, weights: Mapping[str, float]) -> float:
    known = evidence(candidate)
    if unknown := weights.keys() - known.keys():
        raise ModelError(f"the model's verdict needs {sorted(unknown)}; upgrade o3d-lepard")
    return sum(weight * known[name] for name, weight in weights.items())
