"""Where the simulator puts its first cards, and what the agent calls them."""

NVIDIA, INTEL, NEUTRAL = "gpu.nvidia.com", "gpu.intel.com", "gpu.gpuyard.dev"
NVIDIA_GPU, I915, XE = "nvidia.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe"
SLOTS = [f"0000:{bus}:00.0" for bus in ("18", "19", "3b", "3c", "5e", "5f", "9b", "9c")]
GPU = [f"gpu-0000-{slot[5:7]}-00-0" for slot in SLOTS]
FLEX = [f"0000-{slot[5:7]}-00-0-0x56c0" for slot in SLOTS]
