"""How two surfaces meet under a pose. A wrong pose lays some parts together, and others just beside."""

import numpy as np

from o3d_lepard.evidence import CONTACT_SEARCH, Contact, contact_masks
from o3d_lepard.icp import lever_arms, plane_jacobian
from o3d_lepard.poses import make_pose, move
from o3d_lepard.sheet import Sheet, every_nth

_PROBES = 900


def measure_contact(source: Sheet, target: Sheet, pose: np.ndarray) -> Contact:
    both_ways = _one_way(source, target, pose), _one_way(target, source, np.linalg.inv(pose))
    return Contact(*np.sum(both_ways, axis=0).tolist())


def measure_self_contact(sheet: Sheet) -> Contact:
    """With a copy on another grid, so that the two have different noise."""
    return _one_way(
        sheet,
        Sheet(sheet.points + 0.5 * sheet.spacing, 1.5 * sheet.spacing),
        make_pose(shift=0.5 * sheet.spacing),
    )


def lie_together(source: Sheet, target: Sheet, pose: np.ndarray) -> bool:
    """Whether enough is near and parallel to be worth an ICP, which costs ten times as much."""
    if len(source.points) > len(target.points):
        return lie_together(target, source, np.linalg.inv(pose))
    rows = every_nth(np.arange(len(source.points)), 200)
    near, _, normals = target.nearest(move(source.points[rows], pose), 2 * target.spacing)
    cosines = np.abs(np.vecdot(source.normals[rows[near]] @ pose[:3, :3].T, normals))
    return int(np.sum(cosines > 0.9)) > max(0.04 * len(rows), 0.25 * len(near))


def _one_way(moving: Sheet, fixed: Sheet, pose: np.ndarray) -> Contact:
    rows = np.arange(len(moving.points))
    if len(rows) > 2 * len(fixed.points):  # most of a whole lies nowhere near its part
        reach = np.linalg.norm(fixed.points, axis=1).max() + CONTACT_SEARCH * fixed.spacing
        distances = np.linalg.norm(moving.points - np.linalg.inv(pose)[:3, 3], axis=1)
        rows = rows[distances <= max(reach, distances.min())]
    sample = every_nth(rows, _PROBES)
    probes = move(moving.points[sample], pose)
    near, offsets, normals = fixed.nearest(probes, CONTACT_SEARCH * fixed.spacing)
    offsets /= fixed.spacing
    own_normals = moving.normals[sample[near]] @ pose[:3, :3].T
    squared_gaps, heights = np.vecdot(offsets, offsets), np.abs(np.vecdot(offsets, normals))
    cosines = np.abs(np.vecdot(own_normals, normals))
    *counted, gripping = contact_masks(squared_gaps, heights, cosines)
    grip = _grip(probes[near[gripping]], own_normals[gripping], normals[gripping])
    counts = [*np.sum(counted, axis=1), grip]
    return Contact(*np.multiply(counts, len(rows) / len(probes)))


def _grip(points: np.ndarray, own_normals: np.ndarray, normals: np.ndarray) -> float:
    """The least eigenvalue of point-to-plane ICP's Hessian: 0 on a plane, a sphere or a cylinder.

    Each factor takes its normals from one of the scans, so that their noise does not pass for shape.
    """
    if len(points) < 6:
        return 0.0
    arms = lever_arms(points)[0]
    own_normals = own_normals * np.sign(np.vecdot(own_normals, normals))[:, None]
    hessian = plane_jacobian(arms, own_normals).T @ plane_jacobian(arms, normals)
    return max(0.0, float(np.linalg.eigvalsh(hessian + hessian.T)[0]) / 2)
