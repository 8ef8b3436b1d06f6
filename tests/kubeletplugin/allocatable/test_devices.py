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
some = st.sets(st.sampled_from(range(4)))


@given(st.sampled_from(Mode), some, some, st.booleans(), st.booleans())
def test_a_gpu_is_offered_one_way_and_only_while_the_other_is_shut_and_has_no_pod_on_it(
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
    dialect, everything = vendor_profiles()["nvidia"], set(range(4))
    in_slices = set(map(GPUS.index, allocatable_devices(state, dialect, Mode.DRA)))
    listed = advertised_resources(state, dialect).get(NVIDIA_GPU, {}).values()
    healthy = {GPUS.index(device.gpus[0]) for device in listed if device.allocatable}
    assert in_slices == (everything - from_plugin if mode is Mode.DRA and not allocatable else set())
    assert healthy == (everything - claimed if mode is Mode.DP and not sliced else set())
