"""Names that several parts of gpuyard share: its API domain, device attributes and variables."""

DOMAIN = "gpuyard.dev"

STANDARD_DOMAIN = "resource.kubernetes.io"

INTEGRATED = f"{DOMAIN}/integrated"
"""An attribute of Intel's devices, and a label on the PhysicalGPU of an integrated GPU."""

EXTENDED_RESOURCE_ATTRIBUTE = f"{DOMAIN}/extendedResource"
"""The attribute that has a device's resource in `dp` mode, unless it is a whole GPU under the usual name."""

LIBRARY_PATH = "GPUYARD_DRIVER_LIBRARY_PATH"
"""The environment variable that lists more folders in which to look for an injected driver."""
