"""Learned point cloud registration for Open3D: `register(source, target)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from o3d_lepard.errors import CloudError, DeviceError, InputError, ModelError, PluginError

if TYPE_CHECKING:
    from o3d_lepard.cloud import PreparedCloud, prepare
    from o3d_lepard.deformable.pipeline import register_deformable
    from o3d_lepard.deformable.result import DeformableResult
    from o3d_lepard.files.clouds import read_cloud
    from o3d_lepard.matches import Matches
    from o3d_lepard.open3d_results import RegistrationResult
    from o3d_lepard.pipeline import match, register
    from o3d_lepard.plugins.multiway.pipeline import register_many
    from o3d_lepard.plugins.multiway.result import MultiwayResult

__all__ = [
    "CloudError",
    "DeformableResult",
    "DeviceError",
    "InputError",
    "Matches",
    "ModelError",
    "MultiwayResult",
    "PluginError",
    "PreparedCloud",
    "RegistrationResult",
    "match",
    "prepare",
    "read_cloud",
    "register",
    "register_deformable",
    "register_many",
]

# Loaded on first use, because they need Open3D and training must work without it.
_HOMES = {
    "DeformableResult": "deformable.result",
    "Matches": "matches",
    "MultiwayResult": "plugins.multiway.result",
    "PreparedCloud": "cloud",
    "RegistrationResult": "open3d_results",
    "match": "pipeline",
    "prepare": "cloud",
    "read_cloud": "files.clouds",
    "register": "pipeline",
    "register_deformable": "deformable.pipeline",
    "register_many": "plugins.multiway.pipeline",
}


def __getattr__(name: str) -> Any:
    if name in ("plugins", "registry"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
