"""The errors that end an attempt to work out an allocation."""

from gpuyard.api.errors import GpuyardError


class MissingClass(GpuyardError):
    """A request names a DeviceClass or an extended resource that the cluster does not have."""


class CelError(GpuyardError):
    """A selector fails on a device. That stops the scheduler too."""


class Unsupported(GpuyardError):
    """The request is beyond this model, so it cannot predict what the scheduler would do."""
