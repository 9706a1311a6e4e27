"""Joins scans into groups by their links, the best evidence first."""

from collections.abc import Sequence
from enum import IntEnum
from heapq import heappop, heappush, nsmallest
from math import dist
from typing import NamedTuple, Protocol

import numpy as np

from o3d_lepard.plugins.multiway.links import Link
from o3d_lepard.plugins.multiway.pose_graph import Poses
from o3d_lepard.poses import move, rms_gap

JOINING_CONFIDENCE = 0.9
ENOUGH = -np.log(1 - JOINING_CONFIDENCE)  # evidence
SURE_LINK = 0.99  # less sure ones add up too easily, as look-alike scans make the same mistake
_BEYOND_DOUBT = 11.0  # as from two links of 99.6%
WITNESSES = 8  # scans in both groups, with which every join is tested
_MOST_WITNESSES = 24
_AGREEING = 1.5  # in coarse voxels
_MOST_LINKS = 32  # that are compared between two groups
_MOST_RIVALS = 3
_RIVAL_WEIGHT = 0.8


class Standing(IntEnum):
    """What vouches for a link, in the order in which links get their turn."""

    IN_ORDER = 0
    IN_TRIANGLE = 1
    ALONE = 2  # however confident, it waits until the others have spoken
    SUSPECT = 3  # large groups take these first, so that each is judged with many scans around it


class Doubts(Protocol):
    """Evidence against two groups' poses in one frame."""

    def by_sight(self, own: Poses, other: Poses) -> float: ...

    def by_trial(self, own: Poses, other: Poses, links: list[Link]) -> float:
        """Costly, so it is asked only about the best join, with the links that it rests on."""


class _Motion(NamedTuple):
    support: float
    agreeing: list[int]  # links, the one that gives the motion first


class _Offer(NamedTuple):
    turn: tuple[int, int, bool, float]
    own: int
    other: int
    links: int  # how many there were between the two groups
    motions: list[_Motion]


class Joining:
    def __init__(
        self, scans: int, links: Sequence[Link], evidence: np.ndarray, standings: np.ndarray, voxel: float
    ) -> None:
        """Groups are named after one of their scans, and links by their place in `links`."""
        self.groups: dict[int, Poses] = {index: {index: np.eye(4)} for index in range(scans)}
        self.home = list(range(scans))
        self.joins: list[list[int]] = []  # the links that each rests on
        self._links, self._evidence, self._standings, self._voxel = links, evidence, standings, voxel
        self._between: dict[int, dict[int, list[int]]] = {index: {} for index in range(scans)}
        for number, link in enumerate(links):
            shared = self._between[link.source].setdefault(link.target, [])
            self._between[link.target][link.source] = shared
            shared.append(number)
        self._offers: list[_Offer] = []
        for own, neighbours in self._between.items():
            for other in neighbours.keys() & range(own):
                self._offer(own, other)

    def join_all(self, doubts: Doubts) -> None:
        """Refused joins are tried again as long as the groups grow."""
        while True:
            joined, refused = len(self.joins), []
            while self._offers:
                offer = heappop(self._offers)
                is_current = len(self._between.get(offer.own, {}).get(offer.other, ())) == offer.links
                if is_current and not self._try(offer, doubts):
                    refused.append(offer)
            if len(self.joins) == joined:
                return
            self._offers = sorted(refused)

    def _try(self, offer: _Offer, doubts: Doubts) -> bool:
        own, other = sorted((offer.own, offer.other), key=lambda name: len(self.groups[name]))
        motions, standing = offer.motions, offer.turn[0]
        has_witnesses = standing != Standing.IN_ORDER and len(self.groups[own]) >= WITNESSES
        is_weak = _lead(motions) <= _BEYOND_DOUBT or self._is_weak(motions[0])
        if is_weak or has_witnesses or standing == Standing.SUSPECT:
            motions = self._tested(own, other, motions, doubts)
        if not motions or _lead(motions) <= ENOUGH:
            return False
        self.joins.append(motions[0].agreeing)
        self._join(own, other, self._moved(own, motions[0]))
        return True

    def _tested(self, own: int, other: int, motions: list[_Motion], doubts: Doubts) -> list[_Motion]:
        """With the support that the doubts leave, the best first. Empty unless that one has had its trial."""
        motions = [
            m._replace(support=_saturated(m.support) - doubts.by_sight(*self._around(own, other, m)))
            for m in motions
        ]
        for _ in range(2):  # if the best is refuted, the next gets its trial
            best, *rest = sorted(motions, reverse=True)
            if best.support <= ENOUGH:
                break
            less = doubts.by_trial(*self._around(own, other, best), [self._links[k] for k in best.agreeing])
            motions = [best._replace(support=best.support - less), *rest]
            if motions[0] is max(motions):
                return motions
            if less == np.inf:
                break
        return []

    def _is_weak(self, motion: _Motion) -> bool:
        return all(self._links[number].confidence < SURE_LINK for number in motion.agreeing)

    def _around(self, own: int, other: int, motion: _Motion) -> tuple[Poses, Poses]:
        """Both groups' scans near the join. Far off, the two ends of a loop may disagree by their drift."""
        link, sides = self._links[motion.agreeing[0]], (self._moved(own, motion), self.groups[other])
        place = sides[link.source in sides[1]][link.source][:3, 3]
        near, far = (
            dict(nsmallest(_MOST_WITNESSES, side.items(), key=lambda item: dist(item[1][:3, 3], place)))
            for side in sides
        )
        return near, far

    def _moved(self, own: int, motion: _Motion) -> Poses:
        step = self._motion(motion.agreeing[0], own)
        return {index: step @ pose for index, pose in self.groups[own].items()}

    def _join(self, own: int, other: int, moved: Poses) -> None:
        """The larger group keeps its name and its frame, so that the work follows the smaller one's size."""
        self.groups[other] |= moved
        for index in self.groups.pop(own):
            self.home[index] = other
        for neighbour, numbers in self._between.pop(own).items():
            del self._between[neighbour][own]
            if neighbour != other:
                shared = self._between[other].get(neighbour, []) + numbers
                self._between[other][neighbour] = self._between[neighbour][other] = shared
                self._offer(other, neighbour)

    def _offer(self, own: int, other: int) -> None:
        """The few motions between two groups that most evidence agrees on."""
        numbers = self._between[own][other]
        if self._evidence[numbers].sum() <= ENOUGH:
            return
        telling = nsmallest(
            _MOST_LINKS, numbers, key=lambda k: (self._standings[k] != Standing.IN_ORDER, -self._evidence[k])
        )
        motions = np.array([self._motion(number, own) for number in telling])
        gaps = [rms_gap(self._probes(n, own), motions, m) for n, m in zip(telling, motions, strict=True)]
        agree = np.array(gaps) < _AGREEING * self._voxel
        support, left = self._evidence[telling] @ agree, np.ones(len(telling), bool)
        if self._standings[telling[0]] == Standing.IN_ORDER:  # rivals will be disputes, if they hold
            left &= agree[:, 0]
        best: list[_Motion] = []
        while left.any() and len(best) <= _MOST_RIVALS:
            k = int(np.argmax(support * left))
            best.append(_Motion(support[k], [telling[k], *np.compress(agree[:, k], telling).tolist()]))
            left &= ~agree[:, k]
        if best[0].support > ENOUGH:
            standing, size = self._standings[best[0].agreeing].min(), 0
            if standing == Standing.ALONE and len(set(best[0].agreeing)) > 1:
                standing = Standing.IN_TRIANGLE
            elif standing == Standing.SUSPECT:
                size = max(len(self.groups[own]), len(self.groups[other]))
            turn = standing, -size, self._is_weak(best[0]), -_lead(best)
            heappush(self._offers, _Offer(turn, own, other, len(numbers), best))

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


def _saturated(support: float) -> float:
    """Ever more links to one place prove ever less: if it repeats, they are all wrong."""
    return min(support, _BEYOND_DOUBT + 2 * np.log(max(1, support / _BEYOND_DOUBT)))


def _lead(motions: Sequence[_Motion]) -> float:
    return motions[0].support - _RIVAL_WEIGHT * max([0, *(rival.support for rival in motions[1:])])
