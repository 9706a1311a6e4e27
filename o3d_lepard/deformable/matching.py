"""The deformable Lepard's graphs: match, warp by the matches, and match again. Lengths are coarse voxels."""

from typing import NamedTuple

import numpy as np

from o3d_lepard.lepard import LepardMatcher, by_side, located
from o3d_lepard.matches import REMATCHES, PointMatches, Tensors
from o3d_lepard.poses import move_each
from o3d_lepard.runtime import Runtime


class Matching(NamedTuple):
    first: PointMatches  # coarse, and resting on no warp
    last: PointMatches  # finer


def match_and_rematch(lepard: LepardMatcher, clouds: tuple[Tensors, ...]) -> Matching:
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
