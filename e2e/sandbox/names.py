"""The PCI slots in which the simulator puts its first GPUs, and the names that the agent gives them."""

# The DRA drivers, each of which has a DeviceClass of the same name, and the class for any vendor's GPU.
NVIDIA = "gpu.nvidia.com"
INTEL = "gpu.intel.com"
NEUTRAL = "gpu.gpuyard.dev"

# The extended resources of device plugin mode.
NVIDIA_GPU = "nvidia.com/gpu"
I915 = "gpu.intel.com/i915"
XE = "gpu.intel.com/xe"

SLOTS = [f"0000:{bus}:00.0" for bus in ("18", "19", "3b", "3c", "5e", "5f", "9b", "9c")]
GPU = [f"gpu-0000-{slot[5:7]}-00-0" for slot in SLOTS]
"""The device name of an NVIDIA GPU in each slot."""
FLEX = [f"0000-{slot[5:7]}-00-0-0x56c0" for slot in SLOTS]
"""The device name of an Intel Flex 170 in each slot."""


def mig_device(partition: str, index: int = 0) -> str:
    """Return the device name of a MIG partition, such as "1g10gb-19-0-0", of the GPU with that index."""
    return f"{GPU[index]}-mig-{partition}"
