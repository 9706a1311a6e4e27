"""From links, some of them wrong, to groups of scans that agree. Groups join best evidence first."""

from collections import defaultdict
from collections.abc import Sequence, Set
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from o3d_lepard.evidence import TRUSTED_ABOVE
from o3d_lepard.plugins.multiway.links import Link, link_gap
from o3d_lepard.plugins.multiway.pose_graph import Poses
from o3d_lepard.poses import move, rms_gap

_LEAST_CONFIDENCE = 0.02
_SUREST = 0.999
_TRIANGLE = 0.7  # the evidence that a closed triangle adds to a link, and a broken one takes away
_MOST_TRIANGLES = 4
JOINING_CONFIDENCE = 0.9
_ENOUGH = -np.log(1 - JOINING_CONFIDENCE)
_BEYOND_DOUBT = 11.0  # as from two links of 99.6%
_SURE_LINK = 0.99  # less sure ones add up too easily, as look-alike scans make the same mistake
# In coarse voxels: the gap that a cycle may leave, how that grows with its length, and its limit.
_TOLERANCE, _DRIFT, _MOST_DRIFT = 1.0, 0.08, 8.0
_LOOP_DRIFT = 0.25  # per step: the limit for a sure link that closes a long loop
_MOST_RIVALS = 3
_RIVAL_WEIGHT = 0.8


class Doubts(Protocol):
    """Evidence against two groups' poses in one frame."""

    def by_sight(self, own: Poses, other: Poses) -> float: ...

    def by_trial(self, own: Poses, other: Poses, links: list[Link]) -> float:
        """Costly, so it is asked only about the best join, with the links that it rests on."""


class _Motion(NamedTuple):
    support: float
    agreeing: list[int]  # links, the one that gives the motion first


class Assembly(NamedTuple):
    groups: list[Poses]  # the largest first, and lone scans too
    links: list[Link]  # those that agree with them


def assemble(scans: int, links: Sequence[Link], voxel: float, doubts: Doubts) -> Assembly:
    links = [link for link in links if link.confidence > _LEAST_CONFIDENCE]
    evidence, closes = _evidence(links, voxel)

    def attempt(evidence: np.ndarray, favoured: Set[int] = frozenset()) -> tuple[_Joining, set[int]]:
        joining = _Joining(scans, links, evidence, closes, voxel, favoured)
        joining.join_all(doubts)
        return joining, _closing_cycles(scans, links, joining, voxel)

    joining, kept = attempt(evidence)
    # A place that repeats gives sure links too. If it has joined first, the true ones are now left over.
    if overruled := {
        number
        for number, (source, target, _, confidence, *_) in enumerate(links)
        if confidence >= _SURE_LINK and joining.home[source] == joining.home[target]
    }.difference(kept):
        rival, theirs = attempt(evidence, overruled)
        own, other = (evidence[list(only)].sum() for only in (kept - theirs, theirs - kept))
        if _outweighs(other, own):
            joining, kept = rival, theirs
        elif not _outweighs(own, other):
            joining, kept = attempt(evidence * [number not in kept ^ theirs for number in range(len(links))])
    groups = [dict(sorted(group.items())) for group in joining.groups.values()]
    return Assembly(sorted(groups, key=lambda g: (-len(g), min(g))), [links[k] for k in sorted(kept)])


def _outweighs(evidence: float, other: float) -> bool:
    """Where several sure links stand against several others, their numbers prove little."""
    return evidence > other * (1.5 if other < _BEYOND_DOUBT else 4)


def _evidence(links: Sequence[Link], voxel: float) -> tuple[np.ndarray, np.ndarray]:
    """Each link's, as a logarithm, with that of the triangles it forms with likely ones; and if any close."""
    onward: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for link in sorted(links, key=lambda own: own.confidence):
        if link.confidence > 0.5:
            onward[link.source][link.target], onward[link.target][link.source] = (
                link.pose,
                np.linalg.inv(link.pose),
            )
    evidence, closes = [], []
    for source, target, pose, confidence, probes, *_ in links:
        detours = [
            onward[k][target] @ onward[source][k] for k in onward[source].keys() & onward[target].keys()
        ]
        closed = int(np.sum(rms_gap(probes, np.reshape(detours, (-1, 4, 4)), pose) < _TOLERANCE * voxel))
        closes.append(closed > 0)
        own = -np.log(1 - min(confidence, _SUREST))
        # A wrong link breaks all its triangles, and a right one only those that hold a wrong one.
        evidence.append(
            own + _TRIANGLE * min(closed, _MOST_TRIANGLES) if closed else own / (1 + len(detours)) ** 0.5
        )
    return np.array(evidence), np.array(closes, bool)


class _Joining:
    def __init__(
        self,
        scans: int,
        links: Sequence[Link],
        evidence: np.ndarray,
        closes: np.ndarray,
        voxel: float,
        favoured: Set[int],
    ) -> None:
        """The `favoured` links join first."""
        self.groups: dict[int, Poses] = {index: {index: np.eye(4)} for index in range(scans)}
        self.home, self.used = list(range(scans)), set[int]()
        self._links, self._evidence, self._closes, self._voxel = links, evidence, closes, voxel
        self._between: dict[int, dict[int, list[int]]] = {index: {} for index in range(scans)}
        for number in np.flatnonzero(evidence).tolist():
            link = links[number]
            shared = self._between[link.source].setdefault(link.target, [])
            self._between[link.target][link.source] = shared
            shared.append(number)
        self._favoured, self._names = favoured, count(scans)
        self._offers: list[tuple[tuple[bool, ...], float, int, int, list[_Motion]]] = []
        for index in range(scans):
            self._offer(index)

    def join_all(self, doubts: Doubts) -> None:
        while self._offers:
            *_, own, other, motions = heappop(self._offers)
            if own not in self.groups or other not in self.groups:
                continue
            fixed = self.groups[other]
            if is_doubtful := _lead(motions) <= _BEYOND_DOUBT or self._is_weak(motions[0]):
                against = (doubts.by_sight(self._moved(own, motion), fixed) for motion in motions)
                weighed = (
                    _Motion(m.support - less, m.agreeing) for m, less in zip(motions, against, strict=True)
                )
                motions = sorted(weighed, reverse=True)
            lead, moved, agreeing = _lead(motions), self._moved(own, motions[0]), motions[0].agreeing
            if is_doubtful and lead > _ENOUGH:
                lead -= doubts.by_trial(moved, fixed, [self._links[number] for number in agreeing])
            if lead > _ENOUGH:
                self.used.update(agreeing)
                self._join(own, other, moved)

    def _is_weak(self, motion: _Motion) -> bool:
        return all(self._links[number].confidence < _SURE_LINK for number in motion.agreeing)

    def _moved(self, own: int, motion: _Motion) -> Poses:
        step = self._motion(motion.agreeing[0], own)
        return {index: step @ pose for index, pose in self.groups[own].items()}

    def _join(self, own: int, other: int, moved: Poses) -> None:
        name = next(self._names)
        self.groups[name], self._between[name] = self.groups.pop(other) | moved, {}
        del self.groups[own]
        for index in self.groups[name]:
            self.home[index] = name
        for old in own, other:
            for neighbour, numbers in self._between.pop(old).items():
                if neighbour not in (own, other):
                    del self._between[neighbour][old]
                    shared = self._between[name][neighbour] = self._between[name].get(neighbour, []) + numbers
                    self._between[neighbour][name] = shared
        self._offer(name)

    def _offer(self, own: int) -> None:
        """For each neighbouring group, the few motions that most evidence agrees on."""
        for other, numbers in self._between[own].items():
            if other > own:
                continue
            numbers = sorted(numbers, key=lambda number: -self._evidence[number])
            motions = np.array([self._motion(number, own) for number in numbers])
            agree = np.array(
                [
                    rms_gap(self._probes(n, own), motions, m) < 1.5 * _TOLERANCE * self._voxel
                    for n, m in zip(numbers, motions, strict=True)
                ]
            )
            support, left = self._evidence[numbers] @ agree, np.ones(len(numbers), bool)
            best: list[_Motion] = []
            while left.any() and len(best) <= _MOST_RIVALS:
                k = int(np.argmax(support * left))
                best.append(_Motion(support[k], [numbers[k], *np.compress(agree[:, k], numbers).tolist()]))
                left &= ~agree[:, k]
            if best[0].support > _ENOUGH:
                # However confident, a link that no cycle vouches for waits until the others have spoken.
                is_alone = len(set(best[0].agreeing)) == 1 and not self._closes[best[0].agreeing[0]]
                waits = self._favoured.isdisjoint(best[0].agreeing), is_alone, self._is_weak(best[0])
                heappush(self._offers, (waits, -_lead(best), own, other, best))

    def _motion(self, number: int, own: int) -> np.ndarray:
        """From the group `own` into the one at the link's other end."""
        source, target, pose, *_ = self._links[number]
        motion = (
            self.groups[self.home[target]][target]
            @ pose
            @ np.linalg.inv(self.groups[self.home[source]][source])
        )
        return motion if self.home[source] == own else np.linalg.inv(motion)

    def _probes(self, number: int, own: int) -> np.ndarray:
        link = self._links[number]
        pose = (
            self.groups[own][link.source]
            if self.home[link.source] == own
            else self.groups[own][link.target] @ link.pose
        )
        return move(link.probes, pose)


def _lead(motions: Sequence[_Motion]) -> float:
    return motions[0].support - _RIVAL_WEIGHT * max([0, *(rival.support for rival in motions[1:])])


def _closing_cycles(scans: int, links: Sequence[Link], joining: _Joining, voxel: float) -> set[int]:
    """The links that joined the groups, and the trusted ones that miss by no more than drift explains."""
    ends = np.reshape([links[number][:2] for number in joining.used], (-1, 2)).astype(int)
    steps = csgraph.shortest_path(
        sparse.coo_array((np.ones(len(ends)), ends.T), (scans, scans)).tocsr(),
        directed=False,
        unweighted=True,
    )
    kept = set(joining.used)
    for number, link in enumerate(links):
        if link.confidence >= TRUSTED_ABOVE and joining.home[link.source] == joining.home[link.target]:
            length = steps[link.source, link.target]
            most = max(_MOST_DRIFT, _LOOP_DRIFT * length * (link.confidence >= _SURE_LINK))
            allowed = min(_TOLERANCE + _DRIFT * length**1.5, most)
            if link_gap(link, joining.groups[joining.home[link.source]]) <= allowed * voxel:
                kept.add(number)
    return kept
