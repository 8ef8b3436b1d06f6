"""Where the simulator puts its first cards, and what the agent calls them."""

from pathlib import Path

SAMPLES = Path(__file__).parent / "stored/v1"
"""Of each format that is stored."""

NVIDIA, INTEL, NEUTRAL = "gpu.nvidia.com", "gpu.intel.com", "gpu.gpuyard.dev"
NVIDIA_GPU, I915, XE = "nvidia.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe"
SLOTS = [f"0000:{bus}:00.0" for bus in ("18", "19", "3b", "3c", "5e", "5f", "9b", "9c")]
GPU = [f"gpu-0000-{slot[5:7]}-00-0" for slot in SLOTS]
FLEX = [f"0000-{slot[5:7]}-00-0-0x56c0" for slot in SLOTS]

SERIAL_LABELS = {
    "gb200": {
        "chassis": "1821225190819",
        "chassis-count": "1",
        "gpu-0": "1761025346615",
        "gpu-1": "1761125340953",
    },
    "h100": {
        f"gpu-{j}": f"165{serial}"
        for j, serial in enumerate(
            (2823054567, 2823055642, 2823055647, 2823055931, 2923033989, 2923034028, 2923034291, 3023018213)
        )
    },
}
"""What gpuid writes for the two real captures."""


def serial_labels(labels):
    return {
        name.partition("/")[2]: value
        for name, value in labels.items()
        if name.startswith("gpuid.github.com/")
    }


def nvidia_config(kind="GpuConfig", **fields):
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, **fields}


def mps(kind="GpuConfig", **fields):
    return nvidia_config(kind, sharing={"strategy": "MPS", "mpsConfig": fields})


def time_slicing(interval):
    return nvidia_config(sharing={"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}})
