"""What the package raises for input that it cannot use. A pair that merely does not fit is no error."""


class InputError(ValueError):
    """An argument or a file cannot be used; the message names the cause."""


class CloudError(InputError):
    """A cloud cannot be read or registered at all."""


class ModelError(InputError):
    """A model or a checkpoint is missing, damaged or too new."""


class DeviceError(InputError):
    """The device that was asked for does not work here."""
