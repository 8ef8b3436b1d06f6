"""What only time brings about in a PhysicalGPU, and the way there and back through its status."""

import time
from dataclasses import replace

from gpuyard.api.modes import Mode
from gpuyard.api.physicalgpu.names import object_name
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.physicalgpu import status as phases
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import MachineInfo, Unavailability, UnavailableReason
from gpuyard.kubeletplugin.physicalgpu import desired
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors import registry
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.node_labels import node_labels

DIALECTS = registry.vendor_profiles()


def course(gpu, *delays):
    """Its phase and state after each of these many seconds."""
    state = NodeState(AgentConfig(["nvidia"]), Mode.DRA, {"nvidia": [gpu]})
    ((name, part),) = desired.desired_physical_gpus("node", MachineInfo(), state, DIALECTS, {}).items()
    status, seen = part.status, []
    for delay in delays:
        slot = PhysicalGpuView.from_object(
            {"metadata": part.metadata | {"name": name, "generation": 1}, "status": status}
        )
        own = phases.status(slot, time.time() + delay, claimed=False)
        status = status | {"conditions": part.status["conditions"] + own["conditions"]}
        seen.append((own["phase"], own["driverBinding"]["managementState"]))
    return seen


def test_a_driver_and_a_stray_binding_get_a_grace_period_and_a_hang_gets_none(simulate, scanner):
    (gpu,) = scanner("nvidia", simulate("l4")).scan()
    late = replace(gpu, problem=Unavailability(UnavailableReason.DRIVER_UNUSABLE, "no library"))
    assert course(late, 0, 700) == [("Initializing", "Unknown"), ("Failed", "Unknown")]
    assert course(replace(gpu, problem=Unavailability(UnavailableReason.HUNG, "silent")), 0) == [
        ("Failed", "Unknown")
    ]
    stray = replace(
        gpu,
        pci=replace(gpu.pci, driver="vfio-pci"),
        problem=Unavailability(UnavailableReason.NO_DRIVER, "vfio"),
    )
    assert [state for _, state in course(stray, 0, 60, 700, 0)] == [
        "Unknown",
        "Unknown",
        "Orphaned",
        "Orphaned",
    ]


def test_the_status_holds_all_that_the_labels_need(simulate, scanner):
    for models in ("gb200:2,b60", "a100,max1550", "geforce"):
        host = simulate(models)
        with host.change() as machine:
            machine.cards[0].nvml["virtualization"] = 2
        gpus = [gpu for vendor in DIALECTS for gpu in scanner(vendor, host).scan()]
        statuses = [physicalgpu_status.to_status(gpu, "API") for gpu in gpus]
        again = list(map(physicalgpu_status.from_status, statuses))
        assert [physicalgpu_status.to_status(gpu, "API") for gpu in again] == statuses
        assert node_labels(again, "m") == node_labels(gpus, "m")
        assert node_labels(again, "m")["nvidia.com/vgpu.present"] == "true"


def test_an_intel_card_has_its_functions_firmware_and_power_limit_and_a_guest_is_not_bare_metal(
    simulate, scanner
):
    host = simulate("flex170", virtual=True)
    with host.change() as machine:
        machine.cards[0].sysfs |= {
            "sriov_totalvfs": "31",
            "i915.mei-gscfi.6144/mei/mei1/fw_ver": "0:2.5.0.2371\n0:1.0",
        }
    status = physicalgpu_status.to_status(scanner("intel", host).scan()[0], "oneAPI")
    assert status["capabilities"]["partitionSupport"] == {
        "supported": True,
        "technology": "SR-IOV",
        "totalSlices": 31,
        "switchable": True,
        "profiles": [{"name": "vf", "profileID": 0, "sliceCount": 1, "maxInstances": 31, "resources": {}}],
    }
    assert (status["currentState"]["firmware"], status["currentState"]["powerLimitCurrentW"]) == (
        {"gsc": "2.5.0.2371"},
        150,
    )
    assert Host(host.root).machine().bare_metal is False


def test_long_node_names_give_distinct_names_that_fit():
    names = {object_name("n" * 252 + last, "10000000:3b:00.0") for last in "ab"}
    assert (len(names), max(map(len, names)) <= 253) == (2, True)
