"""From links, some of them wrong, to groups of scans that agree. Groups join best evidence first."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from o3d_lepard.evidence import TRUSTED_ABOVE
from o3d_lepard.plugins.multiway.links import Link
from o3d_lepard.plugins.multiway.pose_graph import Poses, optimised
from o3d_lepard.poses import move, rms_gap

_LEAST_CONFIDENCE = 0.02
_SUREST = 0.999
_TRIANGLE = 0.7  # the evidence that a closed triangle adds to a link, and a broken one takes away
_MOST_TRIANGLES = 4
JOINING_CONFIDENCE = 0.9
_ENOUGH = -np.log(1 - JOINING_CONFIDENCE)
_BEYOND_DOUBT = 11.0  # as from two links of 99.6%
# In coarse voxels: the gap that a cycle may leave, how that grows with its length, and its limit.
_TOLERANCE, _DRIFT, _MOST_DRIFT = 1.0, 0.08, 8.0

# The evidence against two groups' poses in one frame, which rest on those links.
type Doubt = Callable[[Poses, Poses, list[Link]], float]


class Assembly(NamedTuple):
    groups: list[Poses]  # the largest first, and lone scans too
    links: list[Link]  # those that agree with them


def assemble(scans: int, links: Sequence[Link], voxel: float, doubt: Doubt) -> Assembly:
    links = [link for link in links if link.confidence > _LEAST_CONFIDENCE]
    joining = _Joining(scans, links, *_evidence(links, voxel), voxel)
    joining.join_all(doubt)
    groups = [dict(sorted(group.items())) for group in joining.groups.values()]
    kept = _closing_cycles(scans, links, joining, voxel)
    return Assembly(
        sorted((optimised(group, kept, voxel / 2) for group in groups), key=lambda g: (-len(g), min(g))), kept
    )


def link_gap(link: Link, poses: Poses) -> float:
    return float(rms_gap(link.probes, poses[link.source], poses[link.target] @ link.pose))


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
        self, scans: int, links: Sequence[Link], evidence: np.ndarray, closes: np.ndarray, voxel: float
    ) -> None:
        self.groups: dict[int, Poses] = {index: {index: np.eye(4)} for index in range(scans)}
        self.home, self.used = list(range(scans)), set[int]()
        self._links, self._evidence, self._closes, self._voxel = links, evidence, closes, voxel
        self._between: dict[int, dict[int, list[int]]] = {index: {} for index in range(scans)}
        for number, link in enumerate(links):
            shared = self._between[link.source].setdefault(link.target, [])
            self._between[link.target][link.source] = shared
            shared.append(number)
        self._names = count(scans)
        self._offers: list[tuple[bool, float, int, int, list[int]]] = []
        for index in range(scans):
            self._offer(index)

    def join_all(self, doubt: Doubt) -> None:
        while self._offers:
            _, negated_lead, own, other, agreeing = heappop(self._offers)
            if own not in self.groups or other not in self.groups:
                continue
            motion = self._motion(agreeing[0], own)
            moved = {index: motion @ pose for index, pose in self.groups[own].items()}
            lead, links = -negated_lead, [self._links[number] for number in agreeing]
            if lead > _BEYOND_DOUBT or lead - doubt(moved, self.groups[other], links) > _ENOUGH:
                self.used.update(agreeing)
                self._join(own, other, moved)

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
        """For each neighbouring group, the motion that most evidence agrees on, less that for its rival."""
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
            support = self._evidence[numbers] @ agree
            best = int(support.argmax())
            lead = support[best] - support[~agree[:, best]].max(initial=0) * 0.8
            if lead > _ENOUGH:
                agreeing = [numbers[best], *np.compress(agree[:, best], numbers).tolist()]
                # However confident, a link that no cycle vouches for waits until the others have spoken.
                is_alone = len(set(agreeing)) == 1 and not self._closes[agreeing[0]]
                heappush(self._offers, (is_alone, -lead, own, other, agreeing))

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


def _closing_cycles(scans: int, links: Sequence[Link], joining: _Joining, voxel: float) -> list[Link]:
    """The links that joined the groups, and the trusted ones that miss by no more than drift explains."""
    ends = np.reshape([links[number][:2] for number in joining.used], (-1, 2)).astype(int)
    steps = csgraph.shortest_path(
        sparse.coo_array((np.ones(len(ends)), ends.T), (scans, scans)).tocsr(),
        directed=False,
        unweighted=True,
    )
    kept = []
    for number, link in enumerate(links):
        if number not in joining.used:
            if link.confidence < TRUSTED_ABOVE or joining.home[link.source] != joining.home[link.target]:
                continue
            allowed = min(_TOLERANCE + _DRIFT * steps[link.source, link.target] ** 1.5, _MOST_DRIFT)
            if link_gap(link, joining.groups[joining.home[link.source]]) > allowed * voxel:
                continue
        kept.append(link)
    return kept
