"""Decides which pairs to try, round by round, so that the work grows about linearly with the scans."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from o3d_lepard.candidates import Candidates
from o3d_lepard.contact import measure_contact
from o3d_lepard.evidence import TRUSTED_ABOVE, Contact
from o3d_lepard.icp import polish_pose
from o3d_lepard.plugins.multiway import partners
from o3d_lepard.plugins.multiway.assembly import Assembly, assemble, link_gap
from o3d_lepard.plugins.multiway.links import Link, Task, Work
from o3d_lepard.plugins.multiway.pose_graph import Poses, optimised
from o3d_lepard.plugins.multiway.store import Runner

_PARTNERS = 8  # by likeness, beside the two neighbours in the given order
# For each scan outside the largest group, round by round: the work, and with how many more partners.
_RESCUES: tuple[tuple[Work, int], ...] = ("look", 12), ("search", 2), ("look", 24), ("search", 3)
_ROUGH_PARTNERS = 4
_REFINED_PARTNERS = 5
_LEAST_OVERLAP = 0.15
_CHECKED_PAIRS = 8
_CLASH = 3.0  # times the misfit of a usual link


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
        model = self._extended(tasks, "Matching")
        for work, count in _RESCUES:
            if len(model.groups) > 1:
                model = self._extended(self._rescues(model, work, count), "Placing the rest")
        return self._refined(model)

    def _extended(self, tasks: Iterable[Task], title: str) -> Assembly:
        new = []
        for task in tasks:
            if task[:3] not in self._tried:
                self._tried.add(task[:3])
                new.append(task)
        self._links |= {link[:2]: link for link in self._runner.run(new, title)}
        return assemble(len(self._pieces), list(self._links.values()), self._voxel, self._clash)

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
            pairs |= {(min(index, other), max(index, other)) for other in _largest(shares, count)}
        return sorted(pairs)

    def _clash(self, own: Poses, other: Poses) -> bool:
        """Compares how their surfaces meet with how those of this job's trusted links do."""
        shares = partners.overlaps(self._pieces, own | other, self._voxel)
        pairs = {
            (a, b): max(share, shares[b].get(a, 0))
            for a in own
            for b, share in shares[a].items()
            if b in other
        }
        contacts, fine = [np.zeros(len(Contact._fields))], self._runner.setting.voxels[0]
        for a, b in _largest(pairs, _CHECKED_PAIRS):
            sheets = Candidates(self._pieces[a].cloud, self._pieces[b].cloud, fine, self._voxel).sheets
            pose = polish_pose(*sheets, np.linalg.inv(other[b]) @ own[a], self._voxel)
            contacts.append(np.array(measure_contact(*sheets, pose)))
        usual = [link.misfit for link in self._links.values() if link.confidence > TRUSTED_ABOVE]
        return bool(usual and Contact(*np.sum(contacts, 0)).misfit > _CLASH * np.median(usual) + 0.05)

    def _refined(self, model: Assembly) -> Assembly:
        """By ICP between the scans that the model says overlap most."""
        poses = {index: pose for group in model.groups for index, pose in group.items()}
        pairs = [pair for group in model.groups for pair in self._overlapping(group, _REFINED_PARTNERS)]
        tasks = [Task("refine", a, b, np.linalg.inv(poses[b]) @ poses[a]) for a, b in pairs]
        refined = [
            link for link in self._runner.run(tasks, "Refining") if link_gap(link, poses) < self._voxel
        ]
        links = list(
            ({link[:2]: link for link in model.links} | {link[:2]: link for link in refined}).values()
        )
        return Assembly([optimised(group, links, self._voxel / 5) for group in model.groups], links)


def _largest[Key](shares: Mapping[Key, float], count: int) -> list[Key]:
    enough = (key for key in sorted(shares, key=lambda key: -shares[key]) if shares[key] > _LEAST_OVERLAP)
    return list(islice(enough, count))
