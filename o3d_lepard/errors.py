"""What the package raises for input that it cannot use. A pair that merely does not fit is no error."""

from numbers import Real


class InputError(ValueError):
    """An argument or a file cannot be used; the message names the cause."""


class CloudError(InputError):
    """A cloud cannot be read or registered at all."""


class ModelError(InputError):
    """A model or a checkpoint is missing, damaged or too new."""


class DeviceError(InputError):
    """The device that was asked for does not work here."""


class PluginError(InputError):
    """A matcher or an estimator cannot be loaded, or has answered with something unusable."""


def check_distance(distance: object) -> float:
    if not (isinstance(distance, Real) and 0 < float(distance) < float("inf")):
        raise InputError(f"max_correspondence_distance must be a positive number, not {distance!r}")
    return float(distance)
