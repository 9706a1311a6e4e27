"""Each scan, read once and cut down to what matching needs, at one voxel size for all."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np

from o3d_lepard.cloud import CloudLike, PreparedCloud, prepare_as
from o3d_lepard.errors import CloudError
from o3d_lepard.lepard import LepardMatcher
from o3d_lepard.matches import BUDGETS, Tensors
from o3d_lepard.progress import with_progress
from o3d_lepard.sheet import Sheet
from o3d_lepard.surface import VoxelSizes
from o3d_lepard.units import OTHER_UNIT_RATIO

FIRST_SHARE = 0.5  # of the point budgets, for the look that all pairs get
_TYPICAL = 0.6  # the quantile of the scans' voxel sizes that all share
_MISFITS = 1 / 3.5, 2.0  # the limits of a scan's own voxel size, over the shared one
_MOST_NAMED = 5
_KEPT = "coarse", "coarse_surfels", "coarse_features"


@dataclass(frozen=True)
class Piece:
    """Equal pieces have equal surfaces."""

    digest: str
    cloud: PreparedCloud = field(compare=False)
    encoding: Tensors = field(compare=False, default_factory=dict)
    is_typical: bool = field(compare=False, default=True)  # else its pairs choose their own voxel sizes

    def spots(self, voxel: float) -> np.ndarray:
        """A point in each cell of the centred surface."""
        return Sheet.of(self.cloud, voxel).points


def load_pieces(clouds: Sequence[CloudLike], threads: int) -> list[Piece]:
    """Names all that cannot be used. Only as many as there are threads are ever held at full size."""

    def load(index: int) -> Piece | CloudError:
        given = clouds[index]
        try:
            cloud = copy(
                prepare_as(str(given) if isinstance(given, str | os.PathLike) else f"scan {index}", given)
            )
        except CloudError as error:
            return error
        cloud.points = cloud.samples = cloud.surface.points + cloud.surface.centre
        return Piece(hashlib.sha256(cloud.points.tobytes()).hexdigest(), cloud)

    with ThreadPoolExecutor(threads) as pool:
        loaded = list(with_progress(pool.map(load, range(len(clouds))), "Reading", len(clouds)))
    if faults := [str(own) for own in loaded if isinstance(own, CloudError)]:
        more = [f"and {len(faults) - _MOST_NAMED} more"] * (len(faults) > _MOST_NAMED)
        raise CloudError("\n".join(faults[:_MOST_NAMED] + more))
    return [own for own in loaded if isinstance(own, Piece)]


def common_voxels(pieces: Sequence[Piece], share: float) -> VoxelSizes:
    own = [piece.cloud.surface.voxels_for(share * budget for budget in BUDGETS) for piece in pieces]
    # Among few scans, one in another unit would otherwise set the size for all.
    most = OTHER_UNIT_RATIO * median_low(voxels[-1] for voxels in own)
    own = [voxels for voxels in own if voxels[-1] < most]
    return tuple(np.quantile(own, _TYPICAL, axis=0, method="higher").tolist())


def encoded(pieces: Sequence[Piece], lepard: LepardMatcher, threads: int) -> list[Piece]:
    shared = common_voxels(pieces, FIRST_SHARE)

    def encode(piece: Piece) -> Piece:
        own = common_voxels([piece], FIRST_SHARE)
        is_typical = _MISFITS[0] < own[-1] / shared[-1] < _MISFITS[1]
        found = lepard.encode_one(piece.cloud, shared if is_typical else own, 0)
        return replace(piece, encoding={name: found[name] for name in _KEPT}, is_typical=is_typical)

    with ThreadPoolExecutor(threads) as pool:
        return list(with_progress(pool.map(encode, pieces), "Describing", len(pieces)))
