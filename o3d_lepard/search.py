"""Finds candidate poses in rounds of growing effort."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from o3d_lepard.candidates import Candidates, distinct_proposals
from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.estimators import Estimator, PointDSC, Spectral, propose
from o3d_lepard.evidence import Candidate
from o3d_lepard.guess import Guess
from o3d_lepard.lepard import LepardMatcher
from o3d_lepard.matchers import Matcher
from o3d_lepard.matches import BUDGETS, Look, PointMatches
from o3d_lepard.model_file import SHIPPED_POINTDSC
from o3d_lepard.published_lepard import PublishedLepardMatcher
from o3d_lepard.runtime import load_runtime
from o3d_lepard.tiles import area_ratio, sharpen_whole
from o3d_lepard.verdict import Verdict, judge, rank

type Effort = Literal["fast", "auto", "thorough"]


class Round(NamedTuple):
    shares: tuple[float, ...]  # of the point budgets: one more look for each, on a voxel grid of its own
    candidates: int  # the most new ones to examine


_FIRST_ROUNDS = (Round((0.35,), 3), Round((0.6,), 4), Round((1.0,), 6), Round((0.45, 0.8), 10))
ROUNDS: dict[Effort, tuple[Round, ...]] = {
    "fast": _FIRST_ROUNDS[:1],
    "auto": _FIRST_ROUNDS,
    "thorough": (*_FIRST_ROUNDS, Round((0.7, 1.0, 1.0), 16)),
}

_LEAST_SUPPORT_RATIO = 0.12  # to the best proposal's


class PoseSearch:
    def __init__(
        self,
        matcher: Matcher,
        estimators: Sequence[Estimator],
        source: PreparedCloud,
        target: PreparedCloud,
        threads: int | None = None,
        guess: Guess | None = None,
    ) -> None:
        """Each round after the first brings in one more of the estimators."""
        self._matcher, self._estimators, self._threads = matcher, estimators, threads
        self._has_room_for_two = not 1 / 2 < area_ratio(source.surface, target.surface) < 2
        source, target = sharpen_whole(source, target, BUDGETS[0])
        fine_voxel, _, coarse_voxel = matcher.voxels(source, target, 1.0)
        self.candidates = Candidates(source, target, fine_voxel, coarse_voxel, guess)
        self.looks: list[Look] = []

    def rounds(
        self, schedule: Sequence[Round], to_the_end: bool = False
    ) -> Iterator[tuple[list[Candidate], Verdict]]:
        """Each round's ranking and verdict. By default a trusted pose ends the search."""
        grid, candidates, weights = 0, self.candidates, self._verdict_weights()
        for number, (shares, count) in enumerate(schedule):
            for share in shares:
                if look := self._matcher.look(candidates.source, candidates.target, share, grid):
                    self.looks.append(look)
                grid += 1
            if number == 0 and self.looks:
                candidates.examine_guess()
            if sum(len(look.matches.source) for look in self.looks) >= 3:
                self._add_candidates(self._estimators[: number + 1], count * (1 + self._has_room_for_two))
            if ranked := rank(candidates, weights):
                verdict = judge(ranked, weights)
                # The larger cloud may repeat itself, and one look often finds only one of the places.
                may_end = number > 0 or not self._has_room_for_two
                if verdict.trusted and may_end and self._has_room_for_two:
                    self._add_twin(ranked[0])
                    verdict = judge(ranked := rank(candidates, weights), weights)
                yield ranked, verdict
                if verdict.trusted and may_end and not to_the_end:
                    return

    def _verdict_weights(self) -> Mapping[str, float]:
        """A Lepard has its own. A PointDSC's ask nothing of the matches but which pose they prefer."""
        for part in (self._matcher, *self._estimators):
            if isinstance(part, LepardMatcher | PublishedLepardMatcher | PointDSC):
                return part.runtime.model.card.verdict
        return _shipped_pointdsc(self._threads).runtime.model.card.verdict

    def _pooled(self) -> tuple[PointMatches, float]:
        """All the looks' matches, and the distance within which one is right."""
        matches = PointMatches.joined(look.matches for look in self.looks).best(None)
        return matches, float(np.mean([look.distance for look in self.looks]))

    def _add_twin(self, best: Candidate) -> None:
        """Attention settles on one of two equal places, so it gets a look with that one hidden."""
        lepard, look = self._matcher, self.looks[0]
        if isinstance(lepard, LepardMatcher) and (matches := lepard.look_elsewhere(look, best.pose)):
            poses = propose(Spectral(lepard.runtime), matches, look.distance)
            proposals = distinct_proposals(matches, poses, look.distance, look.distance, 0)
            self.candidates.examine(proposals, 2, look.distance / 2, eligible=False)
            self.candidates.count_votes(*self._pooled(), len(self.looks))

    def _add_candidates(self, estimators: Sequence[Estimator], count: int) -> None:
        matches, distance = self._pooled()
        poses = np.concatenate([propose(estimator, matches, distance) for estimator in estimators])
        apart = max(distance, self.candidates.coarse_voxel)
        select = partial(
            distinct_proposals, matches, distance=distance, apart=apart, least_ratio=_LEAST_SUPPORT_RATIO
        )
        self.candidates.examine(select(poses), count, apart / 2)
        if (guess := self.candidates.guess) and guess.within:
            # The best poses overall stay, since they may outdo all that are allowed.
            possible = guess.possible(matches, distance)
            if len(possible.source) >= 3:
                near = distinct_proposals(
                    possible, propose(estimators[-1], possible, distance), distance, apart, 0
                )
                self.candidates.examine((own for own in near if guess.allows(own.pose)), count, apart / 2)
        # A lead means nothing unless rivals were looked for, and other estimators need not look.
        have_looked = len(poses) > 1 and all(isinstance(e, Spectral | PointDSC) for e in estimators)
        if len(poses) and not have_looked:
            rivals = select(_shipped_pointdsc(self._threads)(matches, distance))
            self.candidates.examine(rivals, count, apart / 2, eligible=False)
        self.candidates.count_votes(matches, distance, len(self.looks))


def _shipped_pointdsc(threads: int | None) -> PointDSC:
    return PointDSC(load_runtime(SHIPPED_POINTDSC, "cpu", threads))
