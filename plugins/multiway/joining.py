"""Joins scans into groups by their links, the best evidence first."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np

from o3d_lepard.plugins.multiway.links import Link
from o3d_lepard.plugins.multiway.pose_graph import Poses
from o3d_lepard.poses import move, rms_gap

JOINING_CONFIDENCE = 0.9
ENOUGH = -np.log(1 - JOINING_CONFIDENCE)  # evidence
SURE_LINK = 0.99  # less sure ones add up too easily, as look-alike scans make the same mistake
_BEYOND_DOUBT = 11.0  # as from two links of 99.6%
_AGREEING = 1.5  # in coarse voxels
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


class Joining:
    def __init__(
        self, scans: int, links: Sequence[Link], evidence: np.ndarray, closes: np.ndarray, voxel: float
    ) -> None:
        self.groups: dict[int, Poses] = {index: {index: np.eye(4)} for index in range(scans)}
        self.home = list(range(scans))
        self.joins: list[list[int]] = []  # the links that each rests on
        self._links, self._evidence, self._closes, self._voxel = links, evidence, closes, voxel
        self._between: dict[int, dict[int, list[int]]] = {index: {} for index in range(scans)}
        for number in np.flatnonzero(evidence).tolist():
            link = links[number]
            shared = self._between[link.source].setdefault(link.target, [])
            self._between[link.target][link.source] = shared
            shared.append(number)
        self._names = count(scans)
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
            if is_doubtful and lead > ENOUGH:
                lead -= doubts.by_trial(moved, fixed, [self._links[number] for number in agreeing])
            if lead > ENOUGH:
                self.joins.append(agreeing)
                self._join(own, other, moved)

    def _is_weak(self, motion: _Motion) -> bool:
        return all(self._links[number].confidence < SURE_LINK for number in motion.agreeing)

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
                    rms_gap(self._probes(n, own), motions, m) < _AGREEING * self._voxel
                    for n, m in zip(numbers, motions, strict=True)
                ]
            )
            support, left = self._evidence[numbers] @ agree, np.ones(len(numbers), bool)
            best: list[_Motion] = []
            while left.any() and len(best) <= _MOST_RIVALS:
                k = int(np.argmax(support * left))
                best.append(_Motion(support[k], [numbers[k], *np.compress(agree[:, k], numbers).tolist()]))
                left &= ~agree[:, k]
            if best[0].support > ENOUGH:
                # However confident, a link that no cycle vouches for waits until the others have spoken.
                is_alone = len(set(best[0].agreeing)) == 1 and not self._closes[best[0].agreeing[0]]
                waits = is_alone, self._is_weak(best[0])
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
