"""Decides which pairs to try, round by round, so that the work grows about linearly with the scans."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from o3d_lepard.plugins.multiway import partners
from o3d_lepard.plugins.multiway.assembly import Assembly, assemble, is_recording
from o3d_lepard.plugins.multiway.inquiry import Inquiry
from o3d_lepard.plugins.multiway.joining import JOINING_CONFIDENCE, SURE_LINK
from o3d_lepard.plugins.multiway.links import Link, Task, Work, link_gap
from o3d_lepard.plugins.multiway.pose_graph import Poses, optimised, relaxed
from o3d_lepard.plugins.multiway.store import Runner

_PARTNERS = 8  # by likeness, beside the two neighbours in the given order
# For each scan outside the largest group, round by round: the work, and with how many more partners.
_RESCUES: tuple[tuple[Work, int], ...] = ("look", 12), ("search", 2), ("look", 24), ("search", 3)
_ROUGH_PARTNERS = 4
_REFINED_PARTNERS = 5
_MOST_CHECKS = 6


class Growth:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._pieces, self._voxel = runner, runner.pieces, runner.setting.voxels[-1]
        self._likeness = partners.likeness(self._pieces)
        self._links: dict[tuple[int, int], Link] = {}
        self._tried: set[tuple[Work, int, int]] = set()

    def grow(self, rough: Poses) -> Assembly:
        scans = range(len(self._pieces))
        known = self._overlapping(rough, _ROUGH_PARTNERS) if rough else []
        tasks = [Task("look", a, b, np.linalg.inv(rough[b]) @ rough[a]) for a, b in known]
        tasks += [Task("look", index, index + 1) for index in scans[:-1]]
        tasks += [
            Task("look", min(a, b), max(a, b)) for a in scans for b in self._likeliest(a, scans)[:_PARTNERS]
        ]
        self._run(tasks, "Matching")
        tasks = self._shortcuts()
        if is_recording(len(scans), self._links.values()):
            sure = {pair for pair, link in self._links.items() if link.confidence > JOINING_CONFIDENCE}
            tasks += [Task("search", *pair) for pair in pairwise(scans) if pair not in sure]
        model = self._extended(tasks, "Confirming")
        for work, count in _RESCUES:
            if len(model.groups) > 1:
                model = self._extended(self._rescues(model, work, count), "Placing the rest")
        return self._refined(model)

    def _extended(self, tasks: list[Task], title: str) -> Assembly:
        """Goes on with the pairs that would confirm or refute the weaker joins."""
        for check in range(1, _MOST_CHECKS + 1):
            self._run(tasks, title)
            inquiry = Inquiry(self._pieces, self._voxel, self._links, self._tried, check == _MOST_CHECKS)
            model = assemble(len(self._pieces), list(self._links.values()), self._voxel, inquiry)
            if not (tasks := inquiry.wanted):
                break
        return model

    def _run(self, tasks: list[Task], title: str) -> None:
        new = {task[:3]: task for task in reversed(tasks) if task[:3] not in self._tried}
        self._tried |= new.keys() | {("look", a, b) for _, a, b in new}  # no look may replace a search's link
        ordered = sorted(new.values(), key=lambda task: task.work == "search")
        self._links |= {link[:2]: link for link in self._runner.run(ordered, title)}

    def _shortcuts(self) -> list[Task]:
        """Pairs that would close a triangle with a sure link that has none. Likeness misses many of them."""
        around: dict[int, Poses] = defaultdict(dict)
        for source, target, pose, confidence, *_ in self._links.values():
            if confidence >= SURE_LINK:
                around[target][source], around[source][target] = pose, np.linalg.inv(pose)
        tasks = []
        for poses in around.values():
            if lone := [index for index in poses if around[index].keys().isdisjoint(poses)]:
                for a, shares in partners.overlaps(self._pieces, poses, self._voxel, lone).items():
                    tasks += [Task("look", min(a, b), max(a, b)) for b in partners.largest(shares, 1)]
        return tasks

    def _likeliest(self, index: int, others: Iterable[int]) -> list[int]:
        return sorted(
            (other for other in others if other != index), key=lambda other: -self._likeness[index, other]
        )

    def _rescues(self, model: Assembly, work: Work, count: int) -> list[Task]:
        """Pairs across groups: for a look the most alike, and for a search the most promising so far."""
        tasks = []
        for group in model.groups[1:]:
            pairs = {
                (min(a, b), max(a, b)) for a in group for b in range(len(self._pieces)) if b not in group
            }
            untried = [pair for pair in sorted(pairs) if (work, *pair) not in self._tried]
            promise = {
                pair: self._links[pair].confidence if work == "search" and pair in self._links else 0
                for pair in untried
            }
            untried.sort(key=lambda pair: (-promise[pair], -self._likeness[pair]))
            tasks += [Task(work, *pair) for pair in untried[: round(count * len(group) ** 0.5)]]
        return tasks

    def _overlapping(self, poses: Poses, count: int) -> list[tuple[int, int]]:
        pairs = set()
        for index, shares in partners.overlaps(self._pieces, poses, self._voxel).items():
            pairs |= {(min(index, other), max(index, other)) for other in partners.largest(shares, count)}
        return sorted(pairs)

    def _refined(self, model: Assembly) -> Assembly:
        """By ICP between the scans that the model says overlap most."""
        model = model._replace(groups=[relaxed(group, model.links, self._voxel) for group in model.groups])
        poses = {index: pose for group in model.groups for index, pose in group.items()}
        pairs = [pair for group in model.groups for pair in self._overlapping(group, _REFINED_PARTNERS)]
        tasks = [Task("refine", a, b, np.linalg.inv(poses[b]) @ poses[a]) for a, b in pairs]
        refined = [
            link for link in self._runner.run(tasks, "Refining") if link_gap(link, poses) < self._voxel
        ]
        links = list(
            ({link[:2]: link for link in model.links} | {link[:2]: link for link in refined}).values()
        )
        return Assembly(
            [optimised(own, links, self._voxel / 5) for own in model.groups], links, model.disputes
        )
