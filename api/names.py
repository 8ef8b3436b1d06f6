"""Names that several parts of gpuyard share: its API domain, device attributes and variables."""

DOMAIN = "gpuyard.dev"

STANDARD_DOMAIN = "resource.kubernetes.io"

INTEGRATED = f"{DOMAIN}/integrated"
"""An attribute of Intel's devices, and a label on the PhysicalGPU of an integrated GPU."""


LIBRARY_PATH = "GPUYARD_DRIVER_LIBRARY_PATH"
"""The environment variable that lists more folders in which to look for an injected driver."""
