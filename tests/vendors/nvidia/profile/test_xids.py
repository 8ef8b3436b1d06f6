"""Which Xids take a GPU out of service, and how much of it."""

from dataclasses import replace

import pytest

from e2e.sandbox.names import GPU, SLOTS
from gpuyard.api.health import MAX_FAULTS, FaultKind, XidClass
from gpuyard.api.modes import Mode
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.health import HealthFault, affects_device
from gpuyard.domain.partitioning import Partition, Partitioning, PartitionProfile
from gpuyard.domain.partitions.names import device_name
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.allocatable.devices import allocatable_devices
from gpuyard.kubeletplugin.health import event_rules, gpu_health, rules
from gpuyard.kubeletplugin.health.gpu_health import CheckTime, GpuHealth
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.nvidia.profile.xids import HARMLESS, incident
from gpuyard.vendors.registry import vendor_profiles

DEFAULTS = AgentConfig()
NOW = CheckTime(1, "boot")
# By the first action in NVIDIA's catalogue.
RESTART_THE_PROGRAM = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, *range(68, 73), 75, 76, 77, 80, *range(82, 87), 88, 89, 94),
    *(*range(96, 106), *range(126, 136), 139),
}
NOTHING = {37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161}
RESET = {46, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158}

SMALL = PartitionProfile("1g.10gb", 19, 9984, 1, 7, {}, range(7), 1)
LARGE = PartitionProfile("3g.40gb", 9, 40192, 3, 2, {}, (0, 4), 4)
PARTS = [
    Partition(SMALL, 0, "MIG-a", (1, 0)),
    Partition(SMALL, 1, "MIG-b", (2, 0)),
    Partition(LARGE, 4, "MIG-c", (3, 0), 1),
    Partition(LARGE, 4, "MIG-d", (3, 1), 1),
]
NAMES = [device_name(GPU[0], partition) for partition in PARTS]
CARD = Gpu(
    "nvidia",
    PciDevice(SLOTS[0], 0x10DE),
    uuid="GPU-1",
    partitioning=Partitioning("MIG", True, profiles=(SMALL, LARGE), partitions=PARTS),
    problem=Unavailability(UnavailableReason.PARTITIONED, ""),
)


def heard(xid, device=None, record=None, settings=DEFAULTS):
    return event_rules.after_driver_event(
        record or GpuHealth(), replace(incident("slot", xid), device=device), settings, NOW
    )


def test_only_the_xids_that_call_for_a_reset_a_reboot_or_a_repair_take_a_gpu_out():
    assert {n for n in range(1, 1000) if heard(n).faults} == RESET | {48, 54, 74, 79, 142, 151}


def test_the_xids_that_call_for_a_restart_of_the_program_are_the_applications():
    programs = {
        n
        for n in range(1, 1000)
        if event_rules.classify(incident("slot", n), DEFAULTS) is XidClass.APPLICATION
    }
    assert programs == RESTART_THE_PROGRAM | {43, 45}


def test_the_harmless_xids_are_those_that_call_for_no_action_on_the_gpu():
    assert RESTART_THE_PROGRAM | NOTHING | {45, 154} == HARMLESS


@pytest.mark.parametrize("xid", [32, 63, 149, 777])
def test_a_gpu_still_leaves_service_if_its_driver_asks_for_a_reset_after_any_other(xid):
    checked = rules.after_check(
        heard(xid), CARD, {"reset_wanted": 1, "recovery_wanted": 1}, {}, DEFAULTS, NOW
    )
    assert [fault.kind for fault in checked.faults] == ["ResetRequired"]


def test_a_stored_fault_for_a_harmless_xid_ends_unless_the_driver_wants_a_recovery():
    stored = GpuHealth(
        faults=tuple(HealthFault(str(n), FaultKind.XID, "", 1, "boot", n) for n in (32, 63, 79, 777))
    )

    def left(values, settings=DEFAULTS):
        return [fault.xid for fault in rules.without_harmless_xids(stored, HARMLESS, values, settings).faults]

    assert left({"recovery_wanted": 0}) == left({"core_temperature": 40}) == [79, 777]
    assert left({"recovery_wanted": 1}) == left({}) == [32, 63, 79, 777]
    assert left({"recovery_wanted": 0}, AgentConfig(hardware_xids=(63,))) == [63, 79, 777]


@pytest.mark.parametrize("mode", [Mode.DRA, Mode.DP])
@pytest.mark.parametrize(
    ("device", "left"),
    [(NAMES[0], NAMES[1:]), (NAMES[3], NAMES[:3]), (NAMES[2].removesuffix("-c0"), NAMES[:2]), (None, [])],
)
def test_the_instances_that_an_xid_does_not_affect_stay_advertised(mode, device, left):
    known = {
        "cordons": (),
        "layouts": (),
        "classes": (),
        "physical_gpus": {},
        "external_allocations": (),
        "drivers_with_slices": (),
    }
    faults = {SLOTS[0]: heard(109, device).faults}
    nvidia = vendor_profiles()["nvidia"]
    state = NodeState(AgentConfig(vendors=["nvidia"]), mode, {"nvidia": [CARD]}, faults, **known)
    assert list(map(nvidia.device_name, allocatable_devices(state, nvidia, mode))) == left


def test_an_instances_fault_concerns_whatever_is_made_in_its_place():
    larger = device_name(GPU[0], Partition(LARGE, 0))
    touched = [
        GPU[0],
        f"{GPU[0]}-vfio",
        "GPU-1",
        larger,
        f"{NAMES[0]}-share-1",
        "MIG-a::1",
        "gpu-0-mig-x-19-1-1",
    ]
    assert all(affects_device(NAMES[0], CARD, held) for held in touched)
    assert not any(
        affects_device(NAMES[0], CARD, held) for held in (NAMES[1], f"{NAMES[1]}-share-0", "MIG-b", "MIG-c")
    )


def test_an_instances_fault_does_not_hide_a_wanted_reset():
    wish = {"reset_wanted": 1, "recovery_wanted": 1}
    checked = rules.after_check(heard(95, NAMES[0]), CARD, wish, {}, DEFAULTS, NOW)
    assert [(fault.kind, fault.device) for fault in checked.faults] == [
        ("Xid", NAMES[0]),
        ("ResetRequired", None),
    ]


def test_too_many_faults_of_instances_become_a_fault_of_the_gpu():
    record = GpuHealth()
    for xid, device in [(xid, device) for xid in RESET for device in NAMES]:
        record = heard(xid, device, record)
    assert len(record.faults) <= MAX_FAULTS
    assert None in {fault.device for fault in record.faults}


def test_merging_keeps_the_faults_of_two_instances_apart():
    assert len(gpu_health.merged(heard(109, NAMES[0]), heard(109, NAMES[1])).faults) == 2


@pytest.mark.parametrize(
    ("reason", "devices", "evicted"),
    [
        ("Xid", [NAMES[0]], [NAMES[0], "MIG-a"]),
        ("Xid", [NAMES[3]], ["MIG-d"]),
        ("Xid", [NAMES[0], None], [*NAMES[:2], "MIG-a", "MIG-d"]),
        ("Hung", [NAMES[0]], [*NAMES[:2], "MIG-a", "MIG-d"]),
    ],
)
def test_only_the_pods_that_a_fault_concerns_are_due_for_eviction(reason, devices, evicted):
    status = {
        "conditions": [{"type": "HardwareHealthy", "status": "False", "reason": reason}],
        "faults": [{"kind": "Xid"} | ({"device": device} if device else {}) for device in devices],
    }
    slot = replace(
        PhysicalGpuView.from_object({"metadata": {"name": "slot", "generation": 1}, "status": status}),
        gpu=CARD,
    )
    assert list(filter(slot.is_faulty_for, [*NAMES[:2], "MIG-a", "MIG-d"])) == evicted
