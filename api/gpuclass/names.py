from gpuyard.api.names import DOMAIN

KIND, PLURAL = "GPUClass", "gpuclasses"

SHARING_LABEL = f"{DOMAIN}/sharing."

TIME_SLICING, MPS = "time-slicing", "mps"


CLASS_DOMAIN = f"class.{DOMAIN}"
