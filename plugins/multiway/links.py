"""The work on one pair, which may run in any process: a search for its pose, or an ICP from a known one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from o3d_lepard.candidates import Candidates
from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.guess import Guess
from o3d_lepard.icp import polish_pose
from o3d_lepard.lepard import LepardMatcher
from o3d_lepard.matches import Tensors
from o3d_lepard.pipeline import load_estimators
from o3d_lepard.plugins.multiway.scans import FIRST_SHARE, Piece
from o3d_lepard.poses import move, rms_gap
from o3d_lepard.refinement import default_distance, refine_pose
from o3d_lepard.runtime import Device, load_runtime
from o3d_lepard.search import ROUNDS, PoseSearch, Round
from o3d_lepard.sheet import every_nth
from o3d_lepard.surface import VoxelSizes

type Work = Literal["look", "search", "refine"]

_SEARCH = Round((0.35, 0.7, 1.0), 12), Round((), 6)
_PROBES = 48
_FEWEST_SHARED = 12  # points of a sheet
_RESIDENT = 128  # scans in each process


class Setting(NamedTuple):
    model: Path
    device: Device
    first_voxels: VoxelSizes
    voxels: VoxelSizes  # at the full budgets


class Task(NamedTuple):
    work: Work
    source: int
    target: int
    guess: np.ndarray | None = None


class Link(NamedTuple):
    source: int
    target: int
    pose: np.ndarray  # between the centred surfaces
    confidence: float
    probes: np.ndarray  # source points in the overlap
    shared: float  # how many points of a sheet they stand for


def link_gap(link: Link, poses: Mapping[int, np.ndarray]) -> float:
    return float(rms_gap(link.probes, poses[link.source], poses[link.target] @ link.pose))


@dataclass(frozen=True)
class _FirstLook(LepardMatcher):
    """From features that were computed once for all of a scan's pairs."""

    setting: Setting
    encodings: tuple[Tensors, ...]

    def __hash__(self) -> int:
        return id(self)

    def voxels(self, source: PreparedCloud, target: PreparedCloud, share: float) -> VoxelSizes:
        return self.setting.first_voxels if share == FIRST_SHARE else self.setting.voxels

    def encode(self, *_: object) -> tuple[Tensors, ...]:
        return self.encodings


def find_link(setting: Setting, task: Task, source: Piece, target: Piece) -> Link | None:
    source, target = _resident(source), _resident(target)
    fine, _, coarse = setting.voxels
    pair = Candidates(source.cloud, target.cloud, fine, coarse)
    if task.work == "refine":
        assert task.guess is not None
        pose, confidence = polish_pose(*pair.sheets, task.guess, coarse), 1.0
        pose = refine_pose(source.cloud, target.cloud, pose, fine, default_distance(fine))
    else:
        lepard = LepardMatcher(load_runtime(setting.model, setting.device, 1, "lepard"))
        schedule = ROUNDS["fast"] if task.work == "look" else _SEARCH
        if task.work == "look" and source.is_typical and target.is_typical:
            lepard = _FirstLook(lepard.runtime, setting, (source.encoding, target.encoding))
            schedule = (Round((FIRST_SHARE,), 2),)
        arrival = np.eye(4)
        arrival[:3, 3] = source.cloud.surface.centre - target.cloud.surface.centre
        estimators = load_estimators("auto", lepard, setting.device, 1)
        search = PoseSearch(lepard, estimators, source.cloud, target.cloud, 1, Guess(arrival, task.guess))
        verdicts = [verdict for _, verdict in search.rounds(schedule, to_the_end=True)]
        if not verdicts or (best := verdicts[-1].candidate) is None:
            return None
        pose, confidence = best.pose, verdicts[-1].confidence
    own, other = pair.sheets
    shared = own.points[other.nearest(move(own.points, pose), other.spacing)[0]]
    if len(shared) < _FEWEST_SHARED:
        return None
    return Link(task.source, task.target, pose, confidence, every_nth(shared, _PROBES), len(shared))


@lru_cache(maxsize=_RESIDENT)
def _resident(piece: Piece) -> Piece:
    """A worker process gets a new copy with each task. The first keeps its normals and trees."""
    return piece
