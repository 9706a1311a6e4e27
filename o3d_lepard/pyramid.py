"""The network's view of one cloud: three voxel levels and the neighbours that link them."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from o3d_lepard.surface import VoxelSizes
from o3d_lepard.voxels import thin

LEVELS = "fine", "middle", "coarse"
LINKS = {
    ("fine", "fine"): 16,
    ("middle", "fine"): 16,
    ("middle", "middle"): 24,
    ("coarse", "middle"): 16,
    ("coarse", "coarse"): 16,
}


class Pyramid[Array](NamedTuple):
    """Points in units of the coarse voxel. `a_to_b` lists the nearest points of level b, nearest first."""

    fine: Array
    middle: Array
    coarse: Array
    voxels: Array
    fine_to_fine: Array
    middle_to_fine: Array
    middle_to_middle: Array
    coarse_to_middle: Array
    coarse_to_coarse: Array


def build_pyramid(points: np.ndarray, voxels: VoxelSizes, rotation: np.ndarray) -> Pyramid[np.ndarray]:
    """The levels of centred points, on a voxel grid that is turned by `rotation`. The points do not turn."""
    relative = np.array(voxels) / voxels[-1]
    turned, levels = points @ (rotation / voxels[-1]), []
    for voxel in relative:
        turned = thin(turned, voxel)
        levels.append(turned @ rotation.T)
    trees = {
        name: KDTree(level, balanced_tree=False, compact_nodes=False)
        for name, level in zip(LEVELS, levels, strict=True)
    }
    return Pyramid(
        **{name: tree.data.astype(np.float32) for name, tree in trees.items()},
        voxels=relative.astype(np.float32),
        **{f"{a}_to_{b}": _nearest(trees[a], trees[b], count) for (a, b), count in LINKS.items()},
    )


def _nearest(queries: KDTree, level: KDTree, count: int) -> np.ndarray:
    """A level with too few points repeats the farthest one."""
    return level.query(queries.data, np.minimum(np.arange(1, count + 1), level.n))[1]
