from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.gpu import Gpu, PciDevice
from gpuyard.api.modes import Mode
from gpuyard.kubeletplugin.deviceplugin.resources import advertised
from gpuyard.kubeletplugin.holds import ForeignHold, HeldDevice, Hold
from gpuyard.kubeletplugin.offers import offer
from gpuyard.kubeletplugin.settings import Rules
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.registry import dialects
from tests.names import GPU, NVIDIA, NVIDIA_GPU, SLOTS

GPUS = [Gpu("nvidia", PciDevice(slot, 0x10DE), uuid=f"GPU-{n}{n}") for n, slot in enumerate(SLOTS[:4])]
some = st.sets(st.sampled_from(range(4)))


@given(st.sampled_from(Mode), some, some, st.booleans(), st.booleans())
def test_a_gpu_is_offered_one_way_and_only_while_the_other_is_shut_and_has_no_pod_on_it(
    mode, claimed, from_plugin, sliced, allocatable
):
    state = NodeState(
        Rules(["nvidia"]),
        mode=mode,
        leading=True,
        cordons=(),
        layouts=(),
        classes=(),
        entries={},
        gpus={"nvidia": GPUS},
        claims=[Hold(NVIDIA, f"uid{n}", None, None, (HeldDevice(GPU[n]),)) for n in claimed],
        foreign=[ForeignHold("a/pod", NVIDIA_GPU, GPUS[n].uuid) for n in from_plugin],
        sliced={NVIDIA} if sliced else set(),
        advertised=frozenset([NVIDIA_GPU] if allocatable else []),
    )
    dialect, everything = dialects()["nvidia"], set(range(4))
    in_slices = set(map(GPUS.index, offer(state, dialect, Mode.DRA)))
    listed = advertised(state, dialect).get(NVIDIA_GPU, {}).values()
    healthy = {GPUS.index(device.gpus[0]) for device in listed if device.on_offer}
    assert in_slices == (everything - from_plugin if mode is Mode.DRA and not allocatable else set())
    assert healthy == (everything - claimed if mode is Mode.DP and not sliced else set())
