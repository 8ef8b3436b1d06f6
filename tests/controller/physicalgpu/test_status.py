"""A PhysicalGPU's grace periods, and the round trip of a GPU through its status."""

import time
from dataclasses import replace

import pytest

from gpuyard.api.modes import Mode
from gpuyard.api.physicalgpu.names import object_name
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.physicalgpu.status import desired_status
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import MachineInfo, Unavailability, UnavailableReason
from gpuyard.kubeletplugin.physicalgpu.desired import desired_physical_gpus
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors import registry
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.node_labels import node_labels

PROFILES = registry.vendor_profiles()


@pytest.fixture
def l4(simulate, scanner):
    (gpu,) = scanner("nvidia", simulate("l4")).scan()
    return gpu


def states_after(gpu, *delays):
    """Return the phase and the management state that the controller writes after each of these delays."""
    state = NodeState(AgentConfig(["nvidia"]), Mode.DRA, {"nvidia": [gpu]})
    ((name, from_agent),) = desired_physical_gpus("node", MachineInfo(), state, PROFILES, {}).items()
    metadata = from_agent.metadata | {"name": name, "generation": 1}
    stored = from_agent.status
    states = []
    for delay in delays:
        view = PhysicalGpuView.from_object({"metadata": metadata, "status": stored})
        written = desired_status(view, time.time() + delay, claimed=False)
        stored = stored | {"conditions": from_agent.status["conditions"] + written["conditions"]}
        states.append((written["phase"], written["driverBinding"]["managementState"]))
    return states


def test_an_unusable_driver_fails_only_after_a_grace_period(l4):
    late = replace(l4, problem=Unavailability(UnavailableReason.DRIVER_UNUSABLE, "no library"))
    assert states_after(late, 0, 700) == [("Initializing", "Unknown"), ("Failed", "Unknown")]


def test_a_hung_gpu_fails_at_once(l4):
    hung = replace(l4, problem=Unavailability(UnavailableReason.HUNG, "silent"))
    assert states_after(hung, 0) == [("Failed", "Unknown")]


def test_a_stray_vfio_binding_is_orphaned_for_good_after_a_grace_period(l4):
    problem = Unavailability(UnavailableReason.NO_DRIVER, "vfio")
    stray = replace(l4, pci=replace(l4.pci, driver="vfio-pci"), problem=problem)
    states = [state for _, state in states_after(stray, 0, 60, 700, 0)]
    assert states == ["Unknown", "Unknown", "Orphaned", "Orphaned"]


@pytest.mark.parametrize("models", ["gb200:2,b60", "a100,max1550", "geforce"])
def test_the_status_holds_all_that_the_labels_need(simulate, scanner, models):
    host = simulate(models)
    with host.change() as machine:
        machine.cards[0].nvml["virtualization"] = 2
    gpus = [gpu for vendor in PROFILES for gpu in scanner(vendor, host).scan()]
    statuses = [physicalgpu_status.to_status(gpu, "API") for gpu in gpus]
    read_back = list(map(physicalgpu_status.from_status, statuses))
    assert [physicalgpu_status.to_status(gpu, "API") for gpu in read_back] == statuses
    assert node_labels(read_back, "m") == node_labels(gpus, "m")
    assert node_labels(read_back, "m")["nvidia.com/vgpu.present"] == "true"


@pytest.fixture
def flex170_status(simulate, scanner):
    host = simulate("flex170", virtual=True)
    with host.change() as machine:
        machine.cards[0].sysfs |= {
            "sriov_totalvfs": "31",
            "i915.mei-gscfi.6144/mei/mei1/fw_ver": "0:2.5.0.2371\n0:1.0",
        }
    return physicalgpu_status.to_status(scanner("intel", host).scan()[0], "oneAPI")


def test_an_intel_gpu_lists_its_virtual_functions(flex170_status):
    assert flex170_status["capabilities"]["partitionSupport"] == {
        "supported": True,
        "technology": "SR-IOV",
        "totalSlices": 31,
        "switchable": True,
        "profiles": [{"name": "vf", "profileID": 0, "sliceCount": 1, "maxInstances": 31, "resources": {}}],
    }


def test_an_intel_gpu_shows_its_firmware(flex170_status):
    assert flex170_status["currentState"]["firmware"] == {"gsc": "2.5.0.2371"}


def test_an_intel_gpu_shows_its_power_limit(flex170_status):
    assert flex170_status["currentState"]["powerLimitCurrentW"] == 150


def test_a_guest_is_not_bare_metal(simulate):
    assert Host(simulate("flex170", virtual=True).root).machine().bare_metal is False


def test_long_node_names_give_distinct_names_that_fit():
    names = {object_name("n" * 252 + last, "10000000:3b:00.0") for last in "ab"}
    assert len(names) == 2
    assert max(map(len, names)) <= 253
