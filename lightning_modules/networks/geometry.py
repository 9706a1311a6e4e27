"""Local shape in terms that no rotation changes.

Coordinates and features run along the first axis here. Each step is then one pass over long rows,
which ONNX Runtime and torch both do several times faster than sums over a last axis of three.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PAIR_FEATURES = 10


def take(values: Tensor, index: Tensor) -> Tensor:
    """The rows `index` (B x ...) of `values` (B x N x C), batch by batch."""
    if len(values) > 1:
        starts = torch.arange(len(values), device=index.device) * values.shape[1]
        index = index + starts.view(-1, *[1] * (index.ndim - 1))
    return F.embedding(index, values.flatten(0, 1))


def channels_first(values: Tensor) -> Tensor:
    return values.flatten(0, -2).T.contiguous().unflatten(1, values.shape[:-1])


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """B x N x M, from B x N x 3 and B x M x 3. No matrix product, which mixed precision would round."""
    x, y, z = (p[:, :, None] - q[:, None] for p, q in zip(a.unbind(-1), b.unbind(-1), strict=True))
    return x * x + y * y + z * z


def leading_eigenvector(matrix: Tensor, squarings: int) -> Tensor:
    """Of positive semi-definite matrices (D x D x ...), by repeated squaring: ONNX has no eigensolver."""
    for _ in range(squarings):
        matrix = matrix / (matrix * matrix).sum((0, 1)).sqrt()
        matrix = (matrix[:, :, None] * matrix[:, None]).sum(0)
    # By now every row is a multiple of the eigenvector; the longest is the most exact.
    longest = (matrix * matrix).sum(1, keepdim=True).argmax(0, keepdim=True)
    vector = matrix.gather(0, longest.expand(1, *matrix.shape[1:]))[0]
    return vector / (vector * vector).sum(0).sqrt()


def make_surfels(points: Tensor, patches: Tensor) -> Tensor:
    """B x N x 7: each point, its patch's (B x N x K x 3) normal of either sign, and its roughness."""
    spread = channels_first(patches.transpose(1, 2))
    spread = spread - spread.mean(2, keepdim=True)
    scatter = (spread[:, None] * spread[None]).sum(3)
    identity = torch.eye(3, device=points.device)[:, :, None, None]
    scatter = scatter / (scatter * identity).sum((0, 1)).clamp(min=1e-12) + 1e-4 * identity
    # The adjugate's leading eigenvector is the scatter's least one.
    adjugate = torch.linalg.cross(scatter[[1, 2, 0]], scatter[[2, 0, 1]], dim=1)
    normal = leading_eigenvector(adjugate, squarings=4)
    roughness = (3 * (normal[:, None] * scatter * normal[None]).sum((0, 1))).clamp(min=0).sqrt()
    return torch.cat([points, torch.cat([normal, roughness[None]]).permute(1, 2, 0)], -1)


def pair_features(mine: Tensor, theirs: Tensor, voxel: Tensor | float) -> Tensor:
    """Ten numbers for each pair of surfels (7 x ..., broadcast), unchanged by the normals' signs.

    The sixth tells a shape from its mirror image.
    """
    px, py, pz, nx, ny, nz, my_roughness = mine.unbind()
    qx, qy, qz, mx, my, mz, their_roughness = theirs.unbind()
    x, y, z = qx - px, qy - py, qz - pz
    length = (x * x + y * y + z * z + 1e-6 * voxel * voxel).sqrt()
    my_slope = (nx * x + ny * y + nz * z) / length
    their_slope = (mx * x + my * y + mz * z) / length
    twist = ((ny * mz - nz * my) * x + (nz * mx - nx * mz) * y + (nx * my - ny * mx) * z) / length
    cosine, slopes, reach = nx * mx + ny * my + nz * mz, my_slope * their_slope, length / voxel
    my_slope, their_slope = my_slope.abs(), their_slope.abs()
    return torch.stack(
        [
            (1 + reach).log(),
            my_slope,
            their_slope,
            cosine.abs(),
            3 * slopes * cosine,
            3 * twist * (cosine - slopes),
            (1 + my_slope * reach).log(),
            (1 + their_slope * reach).log(),
            my_roughness.expand_as(length),
            their_roughness.expand_as(length),
        ]
    )


def neighbour_features(centres: Tensor, surfels: Tensor, links: Tensor, voxel: Tensor | float) -> Tensor:
    """10 x B x N x K: the pair features of each centre with the surfels that it links to."""
    return pair_features(channels_first(centres)[..., None], channels_first(take(surfels, links)), voxel)


def all_pair_features(surfels: Tensor) -> Tensor:
    """10 x B x N x N."""
    rows = channels_first(surfels)
    return pair_features(rows[..., None], rows[..., None, :], 1.0)
