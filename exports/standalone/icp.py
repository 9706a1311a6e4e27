"""Point-to-plane ICP, and how two surfaces meet, for S poses at once (B x S x 4 x 4)."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from o3d_lepard.evidence import CONTACT_SEARCH, Contact, contact_masks
from o3d_lepard.exports.standalone.thinning import Cloud, nearest
from o3d_lepard.lightning_modules.networks.geometry import leading_eigenvector, make_surfels, take

_SHORTLIST = 6  # neighbours that one search keeps, for several steps to choose from
_DAMPING = 1e-4
_EYE = torch.eye(3)
# From a vector to the matrix of its cross product.
_CROSS = torch.linalg.cross(_EYE[:, None], _EYE[None]).mT.flatten(1)


class Sheet(NamedTuple):
    """B x N x ..., in which any first rows are spread evenly."""

    points: Tensor
    normals: Tensor
    valid: Tensor

    @classmethod
    def of(cls, cloud: Cloud, neighbours: Tensor) -> "Sheet":
        normals = make_surfels(cloud.points, take(cloud.points, neighbours))[..., 3:6]
        return cls(cloud.points, normals, cloud.valid)

    def first(self, count: int) -> "Sheet":
        return Sheet(*(field[:, :count] for field in self))

    def halves(self) -> tuple["Sheet", "Sheet"]:
        source, target = zip(*(field.chunk(2) for field in self), strict=True)
        return Sheet(*source), Sheet(*target)


def move(points: Tensor, poses: Tensor) -> Tensor:
    """B x S x N x 3, from B x N x 3."""
    return points[:, None] @ poses[..., :3, :3].mT + poses[..., None, :3, 3]


def make_poses(turns: Tensor, shifts: Tensor) -> Tensor:
    bottom = torch.tensor([0.0, 0, 0, 1]).expand(*turns.shape[:-2], 1, 4)
    return torch.cat([torch.cat([turns, shifts[..., None]], -1), bottom], -2)


def inverse(poses: Tensor) -> Tensor:
    return make_poses(poses[..., :3, :3].mT, -(poses[..., None, :3, 3] @ poses[..., :3, :3])[..., 0, :])


def icp(
    probes: Sheet,
    target: Sheet,
    poses: Tensor,
    reaches: Iterable[Tensor | float],
    noise: Tensor | None = None,
) -> Tensor:
    """One search, and a step for each reach. With the scans' `noise` as its kernel it is more exact."""
    around = _around(move(probes.points, poses), target, _SHORTLIST)
    for reach in reaches:
        moved = move(probes.points, poses)
        offsets = moved[..., None, :] - around[..., :3]
        squares = (offsets * offsets).sum(-1, keepdim=True)
        partners = around.gather(3, squares.argmin(3, keepdim=True).expand(-1, -1, -1, 1, 6))[..., 0, :]
        normals = partners[..., 3:]
        heights = ((moved - partners[..., :3]) * normals).sum(-1)
        cosines = (probes.normals[:, None] @ poses[..., :3, :3].mT * normals).sum(-1).abs()
        near = (probes.valid[:, None] & (squares.amin((3, 4)) < reach * reach) & (cosines > 0.7)).float()
        kernel = (1 - (heights / reach) ** 2) ** 2 if noise is None else 1 / (1 + (heights / noise) ** 2)
        arms, centre, radius = _lever_arms(moved, near)
        rows = torch.cat([_jacobian(arms, normals), heights[..., None]], -1)
        system = (rows[..., :6] * (near * kernel)[..., None]).mT @ rows
        step = -_solve(system + (_DAMPING * near.sum(-1) + 1e-3)[..., None, None] * torch.eye(6, 7))
        turn = _rotation(step[..., :3] / radius[..., 0])
        poses = make_poses(turn, (centre - centre @ turn.mT)[..., 0, :] + step[..., 3:]) @ poses
    return poses


def measure_contact(source: Sheet, target: Sheet, poses: Tensor, spacing: Tensor, probes: int) -> Contact:
    """B x S each. Both directions run as one batch."""
    moving = Sheet(*map(torch.cat, zip(source, target, strict=True)))
    fixed = Sheet(*map(torch.cat, zip(target, source, strict=True)))
    poses, spacing = torch.cat([poses, inverse(poses)]), torch.cat([spacing] * 2)[:, None, None]
    sample = moving.first(probes)
    moved, own_normals = move(sample.points, poses), sample.normals[:, None] @ poses[..., :3, :3].mT
    partners = _around(moved, fixed, 1)[..., 0, :]
    offsets, normals = (moved - partners[..., :3]) / spacing[..., None], partners[..., 3:]
    squares, cosines = (offsets * offsets).sum(-1), (own_normals * normals).sum(-1)
    near = sample.valid[:, None] & (squares < CONTACT_SEARCH**2)
    masks = contact_masks(squares, (offsets * normals).sum(-1).abs(), cosines.abs())
    *counted, gripping = ((mask & near).float() for mask in masks)
    arms = _lever_arms(moved, gripping)[0]
    hessian = (_jacobian(arms, own_normals) * (gripping * cosines.sign())[..., None]).mT @ _jacobian(
        arms, normals
    )
    counts = torch.stack([*(mask.sum(-1) for mask in counted), _least_eigenvalue(hessian + hessian.mT) / 2])
    scale = moving.valid.float().sum(1) / sample.valid.float().sum(1).clamp(min=1)
    return Contact(*torch.add(*(counts * scale[:, None]).chunk(2, 1)))


def _around(moved: Tensor, sheet: Sheet, count: int) -> Tensor:
    """B x S x N x count x 6: the nearest points and their normals."""
    rows = nearest(moved.flatten(1, 2), Cloud(sheet.points, sheet.valid), count)
    return take(torch.cat([sheet.points, sheet.normals], -1), rows).unflatten(1, moved.shape[1:3])


def _lever_arms(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shares = (weights / weights.sum(-1, keepdim=True).clamp(min=1))[..., None, :]
    arms = points - (centre := shares @ points)
    radius = (shares @ (arms * arms)).sum(-1, keepdim=True).sqrt().clamp(min=0.1)
    return arms / radius, centre, radius


def _jacobian(arms: Tensor, normals: Tensor) -> Tensor:
    products = (arms[..., None] * normals[..., None, :]).flatten(-2)
    return torch.cat([products @ -_CROSS.T, normals], -1)


def _solve(system: Tensor) -> Tensor:
    """Gauss-Jordan on a positive definite matrix, with the right side as its last column."""
    for k in range(6):
        row = system[..., k : k + 1, :]
        system = system - (system[..., k : k + 1] - torch.eye(6)[:, k : k + 1]) * (row / row[..., k : k + 1])
    return system[..., 6]


def _rotation(vector: Tensor) -> Tensor:
    """Cayley's formula, which is a rotation for any vector, and about that vector's for a short one."""
    cross = (vector @ _CROSS).unflatten(-1, (3, 3))
    return _EYE + (cross + cross @ cross / 2) / (1 + (vector * vector).sum(-1)[..., None, None] / 4)


def _least_eigenvalue(matrix: Tensor) -> Tensor:
    """Or zero, if that is more."""
    size = (matrix * matrix).sum((-1, -2), keepdim=True).sqrt() + 1
    vector = leading_eigenvector((size * torch.eye(6) - matrix).permute(2, 3, 0, 1), 11).permute(1, 2, 0)
    return (vector[..., None, :] @ matrix @ vector[..., None])[..., 0, 0].relu()
