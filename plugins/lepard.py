"""Lepard in place of Open3D's thinning, normals, FPFH and RANSAC."""

from o3d_lepard.cloud import CloudLike
from o3d_lepard.open3d_results import RegistrationResult
from o3d_lepard.pipeline import register


def registration_lepard(
    source: CloudLike, target: CloudLike, max_correspondence_distance: float | None = None
) -> RegistrationResult:
    """A global pose, like RANSAC's: there is no final ICP, so follow it with your own."""
    return register(source, target, max_correspondence_distance=max_correspondence_distance, refine=False)
