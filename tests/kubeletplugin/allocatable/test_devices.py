"""DRA and the device plugin never advertise the same GPU."""

from hypothesis import given
from hypothesis import strategies as st

from e2e.sandbox.names import GPU, NVIDIA, NVIDIA_GPU, SLOTS
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.allocatable.devices import allocatable_devices
from gpuyard.kubeletplugin.allocations import ExternalAllocation, PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.deviceplugin.resources import advertised_resources
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.registry import vendor_profiles

GPUS = [Gpu("nvidia", PciDevice(slot, 0x10DE), uuid=f"GPU-{n}{n}") for n, slot in enumerate(SLOTS[:4])]
subsets = st.sets(st.sampled_from(range(4)))


@given(st.sampled_from(Mode), subsets, subsets, st.booleans(), st.booleans())
def test_a_gpu_is_advertised_in_one_mode_only_once_the_other_has_released_it(
    mode, claimed, from_plugin, sliced, allocatable
):
    state = NodeState(
        AgentConfig(["nvidia"]),
        mode=mode,
        is_leader=True,
        cordons=(),
        layouts=(),
        classes=(),
        physical_gpus={},
        gpus={"nvidia": GPUS},
        claims=[PreparedClaim(NVIDIA, f"uid{n}", None, None, (PreparedDevice(GPU[n]),)) for n in claimed],
        external_allocations=[ExternalAllocation("a/pod", NVIDIA_GPU, GPUS[n].uuid) for n in from_plugin],
        drivers_with_slices={NVIDIA} if sliced else set(),
        allocatable_resources=frozenset([NVIDIA_GPU] if allocatable else []),
    )
    profile = vendor_profiles()["nvidia"]
    everything = set(range(4))
    in_slices = set(map(GPUS.index, allocatable_devices(state, profile, Mode.DRA)))
    listed = advertised_resources(state, profile).get(NVIDIA_GPU, {}).values()
    healthy = {GPUS.index(device.gpus[0]) for device in listed if device.allocatable}
    assert in_slices == (everything - from_plugin if mode is Mode.DRA and not allocatable else set())
    assert healthy == (everything - claimed if mode is Mode.DP and not sliced else set())
