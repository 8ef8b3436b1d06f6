"""The names by which the vendors' profiles know their GPUs."""

import pytest

from e2e.sandbox.names import FLEX, GPU, SLOTS
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.vendors import registry

PROFILES = registry.vendor_profiles()
GPUS = {
    "nvidia": [
        Gpu("nvidia", PciDevice(SLOTS[n], 0x10DE), uuid=f"GPU-{n}abc", nodes=(f"/dev/nvidia{minor}",))
        for n, minor in enumerate((1, 0))
    ],
    "intel": [
        Gpu("intel", PciDevice(SLOTS[n], 0x8086, 0x56C0), nodes=(f"/dev/dri/card{n + 1}",)) for n in (0, 1)
    ],
}


@pytest.mark.parametrize(
    ("vendor", "resource", "device", "held"),
    [
        ("nvidia", "gpu.nvidia.com", "gpu-0", [1]),
        ("nvidia", "gpu.nvidia.com", "gpu-1-mig-2g47gb-14-0", [0]),
        ("nvidia", "gpu.nvidia.com", GPU[1], [1]),
        ("nvidia", "gpu.nvidia.com", "gpu-7", [0, 1]),
        ("nvidia", "gpu.nvidia.com", "gpu-vfio-0", [0, 1]),
        ("nvidia", "nvidia.com/gpu", "GPU-1abc", [1]),
        ("nvidia", "nvidia.com/gpu", "GPU-of-a-card-that-has-gone", []),
        ("nvidia", "nvidia.com/gpu.shared", "GPU-0abc::3", [0]),
        ("nvidia", "example.com/renamed", "GPU-0abc", [0]),
        ("nvidia", "nvidia.com/gpu", "0", [0, 1]),
        ("nvidia", "nvidia.com/mig-1g.5gb", "MIG-9f00", [0, 1]),
        ("nvidia", "nvidia.com/hostdev", "0000:af:00.2", []),
        ("nvidia", "gpu.intel.com/i915", "card1-0", []),
        ("intel", "gpu.intel.com", FLEX[1], [1]),
        ("intel", "gpu.intel.com", "card1", [0, 1]),
        ("intel", "gpu.intel.com/i915", "card2-0", [1]),
        ("intel", "gpu.intel.com/xe", "card9-0", []),
        ("intel", "gpu.intel.com/xe", "another-form", [0, 1]),
        ("intel", "gpu.intel.com/monitoring", "all", []),
        ("intel", "gpu.nvidia.com", "gpu-0", []),
    ],
)
def test_another_plugins_name_leads_to_its_gpu_or_to_all_when_in_doubt(vendor, resource, device, held):
    gpus = GPUS[vendor]
    assert list(PROFILES[vendor].gpus_allocated_as(resource, device, gpus)) == [gpus[n] for n in held]


def test_serial_labels_are_numbered_by_chassis_when_there_are_several():
    cards = [("c2", "s3"), ("c1", "s2"), ("c1", "s1"), ("c1", "s1")]
    gpus = [Gpu("nvidia", PciDevice(SLOTS[0], 0x10DE), chassis_serial=c, serial=s) for c, s in cards]
    labels = PROFILES["nvidia"].node_labels(gpus, None)
    assert {name.partition("/")[2]: value for name, value in labels.items() if name.startswith("gpuid.")} == {
        "chassis-count": "2",
        "chassis-0": "c1",
        "chassis-0-gpu-0": "s1",
        "chassis-0-gpu-1": "s2",
        "chassis-1": "c2",
        "chassis-1-gpu-0": "s3",
    }
