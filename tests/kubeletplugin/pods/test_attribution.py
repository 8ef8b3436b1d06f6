"""Which pod has which GPU."""

from dataclasses import replace

import pytest

from e2e.sandbox.names import NVIDIA, SLOTS
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.allocations import KubeletUsage, PodDevice
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution, devices_annotations
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors import registry

GPUS = [
    Gpu("nvidia", PciDevice(SLOTS[n], 0x10DE), uuid=f"GPU-{n}", nodes=(f"/dev/nvidia{n}",)) for n in range(2)
]


ANNOTATIONS = {"a/p": '{"devices":{"gpu.nvidia.com":["GPU-1"]}}'}


@pytest.fixture
def attribution():
    return GpuAttribution(registry.vendor_profiles().values())


@pytest.fixture
def state():
    """NVIDIA's own DRA driver names a device by its minor number. No GPU has the minor 9."""
    devices = frozenset({PodDevice("a/p", NVIDIA, "gpu-1"), PodDevice("a/unclear", NVIDIA, "gpu-9")})
    return NodeState(AgentConfig(["nvidia"]), gpus={"nvidia": GPUS}, usage=KubeletUsage(devices))


def test_a_device_that_matches_no_gpu_is_left_out(state, attribution):
    assert devices_annotations(state, attribution) == ANNOTATIONS


def test_a_pod_keeps_its_gpu_when_that_loses_its_minor_number(state, attribution):
    devices_annotations(state, attribution)
    lost = replace(GPUS[1], nodes=(), problem=Unavailability(UnavailableReason.LOST, ""))
    assert devices_annotations(replace(state, gpus={"nvidia": [GPUS[0], lost]}), attribution) == ANNOTATIONS
