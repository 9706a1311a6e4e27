"""The deformable Lepard's graphs: match, warp by the matches, and match again. Lengths are coarse voxels."""

from typing import NamedTuple

import numpy as np

from o3d_lepard.cloud import PreparedCloud
from o3d_lepard.lepard import LepardMatcher, by_side, located
from o3d_lepard.matches import REMATCHES, PointMatches, Tensors
from o3d_lepard.parallel import both
from o3d_lepard.poses import move_each
from o3d_lepard.runtime import Runtime
from o3d_lepard.surface import VoxelSizes


class Matching(NamedTuple):
    first: PointMatches  # coarse, and resting on no warp
    last: PointMatches  # finer


def match_both_ways(
    lepard: LepardMatcher, source: PreparedCloud, target: PreparedCloud, voxels: VoxelSizes
) -> Matching | None:
    """A limb that is not found from one side often is from the other, and on another voxel grid."""
    forward, backward = (lepard.encode(source, target, voxels, grid) for grid in (0, 1))
    if min(cloud["coarse"].shape[1] for cloud in forward + backward) < 3:
        return None
    there, back = both(
        lambda: _match_and_rematch(lepard, forward),
        lambda: _match_and_rematch(lepard, backward[::-1]),
        lepard.runtime.threads,
    )
    return Matching(_pooled(there.first, back.first), _pooled(there.last, back.last))


def _pooled(there: PointMatches, back: PointMatches) -> PointMatches:
    pooled = PointMatches.joined([there, PointMatches(back.target, back.source, back.confidence)])
    return pooled._replace(confidence=pooled.confidence / 2)


def _match_and_rematch(lepard: LepardMatcher, clouds: tuple[Tensors, ...]) -> Matching:
    """Confidences are those that outlier rejection leaves."""
    runtime, inputs, coarse = lepard.runtime, by_side(clouds), clouds[0]["coarse"][0]
    found = runtime.run("match", inputs)
    inputs |= {f"{side}_coarse_features": found[f"{side}_context"] for side in ("source", "target")}
    first, poses = local_poses(runtime, located(found, clouds, "coarse", 1.0), coarse)
    last = first
    for stage in range(REMATCHES):
        found = runtime.run("rematch", inputs | {"placed": move_each(coarse, poses)[None].astype(np.float32)})
        wanted = coarse if stage + 1 < REMATCHES else coarse[:2]
        last, poses = local_poses(runtime, located(found, clouds, "middle", 1.0), wanted)
    return Matching(first, last)


def local_poses(
    runtime: Runtime, matches: PointMatches, points: np.ndarray
) -> tuple[PointMatches, np.ndarray]:
    """The matches, weighed by how well they agree with those nearby, and a pose for each point."""
    inputs = matches._asdict() | {"points": points}
    found = runtime.run("estimate", {name: array[None].astype(np.float32) for name, array in inputs.items()})
    return matches._replace(confidence=found["weights"][0].astype(np.float64)), found["poses"][0].astype(
        np.float64
    )
