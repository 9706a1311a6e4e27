"""What the scans themselves have against a join: the space they saw empty, and pairs that should match."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from o3d_lepard.plugins.multiway import partners
from o3d_lepard.plugins.multiway.joining import JOINING_CONFIDENCE, WITNESSES
from o3d_lepard.plugins.multiway.links import Link, Task, Work, link_gap
from o3d_lepard.plugins.multiway.pose_graph import Poses
from o3d_lepard.plugins.multiway.scans import Piece
from o3d_lepard.plugins.multiway.sight import trespass

_CHECKED_PAIRS = 5
_SURE = 0.995  # below it, one look may have overlooked a rival
_TELLING_OVERLAP = 0.3
_AGREEING = 2.0  # in coarse voxels
_REFUTATION = 1.4  # a look misses about one such pair in four
# In generated rooms, 86% of right joins trespass less than this, and 13% of wrong ones.
_USUAL_TRESPASS = 0.1
_TRESPASSING = 12.0  # the evidence in each unit beyond it
_PRESUMED = 10  # trespassing points, or a join that no scan witnesses would pass


@dataclass
class Inquiry:
    """The `Doubts` for one assembly. It notes the work that would settle them in `wanted`."""

    pieces: Sequence[Piece]
    voxel: float
    links: Mapping[tuple[int, int], Link]
    tried: Container[tuple[Work, int, int]]
    is_final: bool  # then a pair that is not tried counts against a join
    wanted: list[Task] = field(default_factory=list)

    def by_sight(self, own: Poses, other: Poses) -> float:
        return _TRESPASSING * max(0, trespass(self.pieces, own, other, self.voxel) - _USUAL_TRESPASS)

    def by_trial(self, own: Poses, other: Poses, links: list[Link]) -> float:
        """Scans that a join lays well over each other should match that way."""
        surest = max(links, key=lambda link: link.confidence)
        if surest.confidence < _SURE and ("search", *surest[:2]) not in self.tried:
            self.wanted.append(Task("search", surest.source, surest.target))
        # Scans that share a surface make the same mistakes, so weak links need a witness of another kind.
        is_weak = surest.confidence < JOINING_CONFIDENCE
        if is_weak and trespass(self.pieces, own, other, self.voxel, _PRESUMED) > _USUAL_TRESPASS:
            return np.inf
        poses, refuting = own | other, 0
        for pair in self._telling_pairs(own, other):
            if ("look", *pair) not in self.tried and not self.is_final:
                self.wanted.append(Task("look", *pair))
            elif pair not in self.links or link_gap(self.links[pair], poses) > _AGREEING * self.voxel:
                refuting += 1
        return _REFUTATION * refuting

    def _telling_pairs(self, own: Poses, other: Poses) -> list[tuple[int, int]]:
        shares = partners.overlaps(self.pieces, own | other, self.voxel, min(other, own, key=len))
        across = {
            (min(a, b), max(a, b)): share
            for a in shares
            for b, share in shares[a].items()
            if (a in own) != (b in own) and share > _TELLING_OVERLAP
        }
        if min(len(own), len(other)) < WITNESSES:
            return partners.largest(across, _CHECKED_PAIRS)
        # The best pairs may all show the one place that repeats.
        return list(islice(_without_shared_scans(partners.largest(across, None)), 2 * _CHECKED_PAIRS))


def _without_shared_scans(pairs: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    taken: set[int] = set()
    for pair in pairs:
        if taken.isdisjoint(pair):
            taken.update(pair)
            yield pair
