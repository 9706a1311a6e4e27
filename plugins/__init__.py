"""Functions with the arguments and results of Open3D's own."""

from o3d_lepard.plugins.lepard import registration_lepard
from o3d_lepard.plugins.pointdsc import (
    registration_pointdsc_based_on_correspondence,
    registration_pointdsc_based_on_feature_matching,
)

__all__ = [
    "registration_lepard",
    "registration_pointdsc_based_on_correspondence",
    "registration_pointdsc_based_on_feature_matching",
]
