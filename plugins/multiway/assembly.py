"""From links, some of them wrong, to groups of scans that agree."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from o3d_lepard.evidence import TRUSTED_ABOVE
from o3d_lepard.plugins.multiway.joining import ENOUGH, SURE_LINK, Doubts, Joining, Standing
from o3d_lepard.plugins.multiway.links import Link, link_gap
from o3d_lepard.plugins.multiway.pose_graph import Poses
from o3d_lepard.poses import rms_gap

_LEAST_CONFIDENCE = 0.02
_SUREST = 0.999
_TRIANGLE = 0.7  # the evidence that a closed triangle adds to a link, and a broken one takes away
_MOST_TRIANGLES = 4
# In coarse voxels: the gap that a cycle may leave, how that grows with its length, and its limit.
_TOLERANCE, _DRIFT, _MOST_DRIFT = 1.0, 0.08, 8.0
_LOOP_DRIFT = 0.25  # per step: the limit for a sure link that closes a long loop
_RECORDING = 0.6  # the share of neighbours in the given order that must match
_ORDER = 1.5  # the evidence that it then adds
_WITNESSES = 8  # scans on each side of a link
_MOST_ATTEMPTS = 4


class Assembly(NamedTuple):
    groups: list[Poses]  # the largest first, and lone scans too
    links: list[Link]  # those that agree with them
    disputes: list[Link]  # sure ones that do not, where nothing tells which is wrong


def assemble(scans: int, links: Sequence[Link], voxel: float, doubts: Doubts) -> Assembly:
    links = [link for link in links if link.confidence > _LEAST_CONFIDENCE]
    evidence, triangles = _evidence(links, voxel)
    standings = np.where(triangles > 0, Standing.IN_TRIANGLE, Standing.ALONE)
    if is_recording(scans, links):
        in_order = np.array(list(map(_links_neighbours, links))) & (triangles >= 0)
        evidence, standings = evidence + _ORDER * in_order, np.where(in_order, Standing.IN_ORDER, standings)
    for _ in range(_MOST_ATTEMPTS):
        joining = Joining(scans, links, evidence, standings, voxel)
        joining.join_all(doubts)
        model = _Model(joining, links, doubts)
        within = [k for k, link in enumerate(links) if joining.home[link.source] == joining.home[link.target]]
        kept = {k for k in within if model.accepts(links[k], voxel)}.union(*joining.joins)
        # A place that repeats gives sure links too. If they have joined first, the true ones are left over.
        overruled = [k for k in within if k not in kept and links[k].confidence >= SURE_LINK]
        disputes = [k for k in overruled if model.doubt(links[k]) < ENOUGH]
        suspects = {index for k in disputes for index in model.suspects(links[k])}
        revised = np.where([not suspects.isdisjoint(link[:2]) for link in links], Standing.SUSPECT, standings)
        if np.array_equal(revised, standings):
            break
        standings = revised
    groups = [dict(sorted(group.items())) for group in joining.groups.values()]
    return Assembly(
        sorted(groups, key=lambda group: (-len(group), min(group))),
        [links[k] for k in sorted(kept)],
        [links[k] for k in disputes if triangles[k] > 0],
    )


def is_recording(scans: int, links: Iterable[Link]) -> bool:
    """Whether most neighbours in the given order match, which makes their links far likelier right."""
    return sum(map(_links_neighbours, links)) > _RECORDING * scans


def _links_neighbours(link: Link) -> bool:
    return link.target == link.source + 1 and link.confidence > TRUSTED_ABOVE


def _evidence(links: Sequence[Link], voxel: float) -> tuple[np.ndarray, np.ndarray]:
    """Each link's, as a logarithm, with that of the triangles it forms with likely ones.

    Also 1 if any of those close, -1 if all break, and 0 if there are none.
    """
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
        closes.append(1 if closed else -bool(detours))
        own = -np.log(1 - min(confidence, _SUREST))
        # A wrong link breaks all its triangles, and a right one only those that hold a wrong one.
        evidence.append(
            own + _TRIANGLE * min(closed, _MOST_TRIANGLES) if closed else own / (1 + len(detours)) ** 0.5
        )
    return np.array(evidence), np.array(closes, int)


class _Model:
    """The groups as trees of joins, each of which can be doubted again now that more scans surround it."""

    def __init__(self, joining: Joining, links: Sequence[Link], doubts: Doubts) -> None:
        self._doubts = doubts
        self._doubted: dict[frozenset[int], float] = {}
        self._poses = {index: pose for group in joining.groups.values() for index, pose in group.items()}
        self._joins = {frozenset(links[join[0]][:2]): links[join[0]] for join in joining.joins}
        ends, size = np.reshape([sorted(pair) for pair in self._joins], (-1, 2)).astype(int), len(self._poses)
        tree = sparse.coo_array((np.ones(len(ends)), ends.T), (size, size)).tocsr()
        self._steps, self._before = csgraph.shortest_path(tree, directed=False, return_predecessors=True)

    def accepts(self, link: Link, voxel: float) -> bool:
        """Whether it is trusted, and misses by no more than drift explains."""
        steps = self._steps[link.source, link.target]
        most = max(_MOST_DRIFT, _LOOP_DRIFT * steps * (link.confidence >= SURE_LINK))
        allowed = min(_TOLERANCE + _DRIFT * steps**1.5, most) * voxel
        return link.confidence >= TRUSTED_ABOVE and link_gap(link, self._poses) <= allowed

    def doubt(self, link: Link) -> float:
        """About the scans around its two ends, placed as it says."""
        poses, (own, other) = self._poses, self._steps[[link.source, link.target]]
        near, far = (
            [k for k in np.lexsort([a, a >= b])[:_WITNESSES].tolist() if a[k] < b[k]]
            for a, b in ((own, other), (other, own))
        )
        motion = poses[link.target] @ link.pose @ np.linalg.inv(poses[link.source])
        return self._doubts.by_sight({k: motion @ poses[k] for k in near}, {k: poses[k] for k in far})

    def suspects(self, link: Link) -> list[int]:
        """The scans of the doubtful joins between its ends."""
        path = [link.target]
        while path[-1] != link.source:
            path.append(int(self._before[link.source, path[-1]]))
        joins = [frozenset(pair) for pair in pairwise(path)]
        self._doubted |= {own: self.doubt(self._joins[own]) for own in joins if own not in self._doubted}
        return [index for own in joins if self._doubted[own] > ENOUGH for index in own]
