DOMAIN = "gpuyard.dev"

STANDARD_DOMAIN = "resource.kubernetes.io"

INTEGRATED = f"{DOMAIN}/integrated"
"""It is an attribute of Intel's devices, and a label of an integrated GPU's PhysicalGPU."""


LIBRARY_PATH = "GPUYARD_DRIVER_LIBRARY_PATH"
"""The variable with more folders in which to look for an injected driver."""
