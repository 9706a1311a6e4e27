"""Functions with the arguments and results of Open3D's own."""

from o3d_lepard.plugins.lepard import registration_lepard

__all__ = ["registration_lepard"]
