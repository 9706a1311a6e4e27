"""A skinned mesh from a skeleton with lumps of flesh on it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

_CELLS = 200  # along the body's longest side
_MOST_CELLS = 2_500_000
_BLEND = 0.45  # of a lump's radius: how far it melts into the others
_SKIN_SOFTNESS = 0.22  # likewise: how gradually the skin passes to the next bone


class Bone(NamedTuple):
    parent: int  # an earlier bone; the first is its own
    joint: np.ndarray
    limits: np.ndarray  # 2 x 3: the least and the most turn about x, y and z, in degrees
    habit: np.ndarray | None = None  # 2 x 3: its turn in a limb at ease, and in a folded one


class Lump(NamedTuple):
    """A tapered capsule, flattened along the axes by `squash`."""

    bone: int
    ends: np.ndarray
    radii: np.ndarray
    squash: np.ndarray

    def distance(self, *coordinates: np.ndarray) -> np.ndarray:
        """From its surface, roughly, and negative inside. The coordinates broadcast."""
        start, squash, radii = (v.astype(np.float32) for v in (self.ends[0], self.squash, self.radii))
        x, y, z = ((own - a) / s for own, a, s in zip(coordinates, start, squash, strict=True))
        u, v, w = (self.ends[1] - self.ends[0]).astype(np.float32) / squash
        along = ((x * u + y * v + z * w) / (u * u + v * v + w * w + np.float32(1e-9))).clip(0, 1)
        away = np.sqrt((x - along * u) ** 2 + (y - along * v) ** 2 + (z - along * w) ** 2)
        return (away - radii[0] - along * (radii[1] - radii[0])) * squash.min()


class Skeleton:
    """In its rest pose, with the limbs apart. It faces along x, and y is its left."""

    def __init__(self) -> None:
        self.bones: list[Bone] = []
        self.lumps: list[Lump] = []
        self.twins: dict[int, int] = {}  # from a bone on the right to the one on the left

    def bone(self, parent: int, joint: ArrayLike, *limits: float | tuple[float, float]) -> int:
        """A limit that is one number holds both ways."""
        ranges = [own if isinstance(own, tuple) else (-own, own) for own in limits]
        self.bones.append(Bone(parent, np.array(joint, float), np.array(ranges, float).T))
        return len(self.bones) - 1

    def set_habits(self, habits: ArrayLike) -> None:
        """Of the last bones."""
        own = np.array(habits, float)
        for index, habit in enumerate(own, len(self.bones) - len(own)):
            self.bones[index] = self.bones[index]._replace(habit=habit)

    def lump(
        self, bone: int, start: ArrayLike, end: ArrayLike, radii: ArrayLike, squash: ArrayLike = (1, 1, 1)
    ) -> None:
        self.lumps.append(Lump(bone, np.array([start, end], float), np.resize(radii, 2), np.array(squash)))

    def mirror(self, first_bone: int, first_lump: int) -> None:
        """Adds on the right all that was added on the left from those indices on."""
        flip, count = np.array([1, -1, 1]), len(self.bones) - first_bone

        def twin(bone: int) -> int:
            return bone + count if bone >= first_bone else bone

        self.twins |= {twin(bone): bone for bone in range(first_bone, len(self.bones))}
        for parent, joint, limits, habit in self.bones[first_bone:]:
            mirrored = None if habit is None else habit * -flip
            self.bones.append(Bone(twin(parent), joint * flip, limits * -flip, mirrored))
        self.lumps += [
            own._replace(bone=twin(own.bone), ends=own.ends * flip) for own in self.lumps[first_lump:]
        ]

    def surface(self) -> tuple[np.ndarray, np.ndarray]:
        """Vertices and triangles of the lumps' smooth union."""
        reach = np.array([(1 + 2 * _BLEND) * own.radii.max() * own.squash.max() for own in self.lumps])[
            :, None
        ]
        ends = np.array([own.ends for own in self.lumps])
        lows, highs = ends.min(1) - reach, ends.max(1) + reach
        size = highs.max(0) - lows.min(0)
        cell = max(size.max() / _CELLS, np.cbrt(size.prod() / _MOST_CELLS))
        origin = lows.min(0) - 3 * cell
        field = np.full((size / cell).astype(int) + 8, size.max(), np.float32)
        for lump, low, high in zip(self.lumps, (lows - origin) / cell, (highs - origin) / cell, strict=True):
            box = tuple(slice(int(a) - 1, int(b) + 3) for a, b in zip(low, high, strict=True))
            axes = (
                (o + cell * steps).astype(np.float32) for o, steps in zip(origin, np.ogrid[box], strict=True)
            )
            own, blend = lump.distance(*axes), np.float32(_BLEND * lump.radii.min() * lump.squash.min())
            overlap = (blend - np.abs(own - field[box])).clip(min=0)
            field[box] = np.minimum(own, field[box]) - overlap * overlap / (4 * blend)
        vertices, triangles = _surface_net(field)
        return origin + cell * vertices, triangles

    def skin_weights(self, vertices: np.ndarray) -> np.ndarray:
        """V x bones. A vertex follows only its nearest bone and those that are joined to that one."""
        coordinates = vertices.T.astype(np.float32, order="C")
        gaps = np.full((len(self.bones), len(vertices)), np.inf, np.float32)
        radii = np.full(len(self.bones), 1e-3, np.float32)
        for lump in self.lumps:
            np.minimum(gaps[lump.bone], lump.distance(*coordinates), out=gaps[lump.bone])
            radii[lump.bone] = max(radii[lump.bone], lump.radii.mean())
        joined = np.eye(len(self.bones), dtype=bool)
        joined[range(len(self.bones)), [bone.parent for bone in self.bones]] = True
        nearest = gaps.argmin(0)
        softness = _SKIN_SOFTNESS * np.sqrt(radii[:, None] * radii[nearest])
        weights = np.exp(((gaps.min(0) - gaps) / softness).clip(min=-30)) * (joined | joined.T)[:, nearest]
        return (weights / weights.sum(0)).T

    def bone_poses(self, angles: np.ndarray) -> np.ndarray:
        """Bones x 3 x 4, from each joint's turn about x, y and z in degrees."""
        poses = np.tile(np.eye(4), (len(self.bones), 1, 1))
        turns = Rotation.from_euler("YZX", angles[:, [1, 2, 0]], degrees=True).as_matrix()
        for index, (bone, turn) in enumerate(zip(self.bones, turns, strict=True)):
            poses[index, :3] = (
                poses[bone.parent, :3] @ np.r_[np.c_[turn, bone.joint - turn @ bone.joint], [[0, 0, 0, 1]]]
            )
        return poses[:, :3]


def _surface_net(field: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The zero level: a vertex in each cell that it crosses, and a quad around each edge that it crosses."""
    inside, values = (field < 0).ravel(), field.ravel()
    strides = np.array(field.strides) // field.itemsize
    crossings, quads = [], []
    for axis, (step, right, up) in enumerate(np.roll(strides, -k) for k in range(3)):
        edges = np.flatnonzero(inside[:-step] != inside[step:])
        points = np.array(np.unravel_index(edges, field.shape), float)
        points[axis] += values[edges] / (values[edges] - values[edges + step])
        crossings.append(points)
        quads.append(edges[:, None] - [0, right, right + up, up])
    corners = np.unique(np.concatenate(quads).ravel(), return_inverse=True)[1]
    sums = [np.bincount(corners, own.repeat(4)) for own in np.concatenate(crossings, 1)]
    triangles = corners.reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
    return (np.array(sums) / np.bincount(corners)).T, triangles
