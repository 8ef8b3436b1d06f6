"""The names that belong to the GPUClass resource. The agent imports them, so they need no pydantic."""

from gpuyard.api.names import DOMAIN

KIND = "GPUClass"
PLURAL = "gpuclasses"

SHARING_LABEL = f"{DOMAIN}/sharing."
"""The prefix of the PhysicalGPU labels that say which sharing modes a GPU supports."""
TIME_SLICING = "time-slicing"
MPS = "mps"

CLASS_DOMAIN = f"class.{DOMAIN}"
"""The domain of the DeviceClasses and extended resources that are generated for GPUClasses."""
