"""The space that a scan saw to be empty. A wrong join tends to put other scans' surfaces there.

Scans come in any pose, so the sensor's place is guessed: it is where the scan hides least of itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from o3d_lepard.plugins.multiway.pose_graph import Poses
from o3d_lepard.plugins.multiway.scans import Piece
from o3d_lepard.poses import move
from o3d_lepard.sheet import Sheet, every_nth

_CELLS = 16  # per radian
_EYES = 80
_DISTANCE = 2.0  # of the eyes, in the scan's RMS radius
_HIDDEN = 0.15  # of its range: how far a point lies behind the nearest one in its direction
_MOST_HIDDEN = 0.3  # of a scan's points; more, and it was not taken from one place
_PLAUSIBLE = 0.03  # how much more of them an eye on the other side may hide
_CLEARANCE = 1.5  # in coarse voxels
_PROBES = 2000


class _View(NamedTuple):
    eye: np.ndarray
    directions: np.ndarray  # sorted
    depths: np.ndarray  # the nearest point's in each
    hidden: float

    @classmethod
    def of(cls, points: np.ndarray, eye: np.ndarray) -> _View:
        directions, ranges = _rays(points, eye)
        directions, own = np.unique(directions, return_inverse=True)
        np.minimum.at(depths := np.full(len(directions), np.inf), own, ranges)
        return cls(eye, directions, depths, float(np.mean(depths[own] < (1 - _HIDDEN) * ranges)))

    def counts(self, points: np.ndarray, voxel: float) -> tuple[int, int]:
        """The points in the far half of the empty space, which depends least on the eye; those at its end."""
        directions, ranges = _rays(points, self.eye)
        rows = np.searchsorted(self.directions, directions).clip(max=len(self.directions) - 1)
        seen = self.directions[rows] == directions
        gaps, ranges = (self.depths[rows] - ranges)[seen], ranges[seen]
        return int(np.sum((gaps > _CLEARANCE * voxel) & (gaps < ranges))), int(np.sum(np.abs(gaps) < voxel))


def trespass(pieces: Sequence[Piece], own: Poses, other: Poses, voxel: float, presumed: int = 0) -> float:
    """How much of two posed groups lies where the other saw nothing, over how much lies where it saw them.

    `presumed` points count as trespassing, so that only many right ones give a low result.
    """
    totals = np.array([presumed, 50])  # so that a few points prove nothing
    for viewers, seen in (own, other), (other, own):
        spots = np.concatenate([move(pieces[index].spots(voxel), pose) for index, pose in seen.items()])
        spots = every_nth(spots, _PROBES)
        for index, pose in viewers.items():
            points = move(spots, np.linalg.inv(pose))
            totals += min((view.counts(points, voxel) for view in _views(pieces[index], voxel)), default=0)
    return float(totals[0] / totals[1])


def _views(piece: Piece, voxel: float) -> list[_View]:
    """The likeliest, and one from behind if a flat or convex scan allows that too."""

    def find() -> list[_View]:
        points = Sheet(piece.cloud.surface.points, voxel / 2).points
        ways = np.random.default_rng(0).normal(size=(_EYES, 3))
        ways *= _DISTANCE * np.linalg.norm(points.std(0)) / np.linalg.norm(ways, axis=1, keepdims=True)
        best, *rest = sorted((_View.of(points, eye) for eye in ways), key=lambda view: view.hidden)
        behind = next(view for view in rest if view.eye @ best.eye < 0)
        if best.hidden > _MOST_HIDDEN:
            return []
        return [best, behind] if behind.hidden < best.hidden + _PLAUSIBLE else [best]

    return piece.cloud.remember(("views", voxel), find)


def _rays(points: np.ndarray, eye: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number of each point's cell of directions, and its range."""
    rays = points - eye
    ranges = np.sqrt(np.vecdot(rays, rays)).clip(min=1e-300)
    cells = np.rint(rays * (_CELLS / ranges)[:, None]).astype(np.int64)
    return cells @ (2 * _CELLS + 1) ** np.arange(3), ranges
