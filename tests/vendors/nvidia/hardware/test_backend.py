"""What NVIDIA's backend finds on a host, also when GPUs or the driver fail."""

import os
import signal

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.processes import children
from gpuyard.domain.attributes import link_group

NOT_SUPPORTED = 3
DRIVER_NOT_LOADED = 9
UNKNOWN = 999


def test_only_a_lost_gpu_is_unusable_until_it_is_healed(simulate, scanner):
    host = simulate("h100:8")
    host.fault(SLOTS[3], "lost")
    nvidia = scanner("nvidia", host, driver_timeout=2)
    assert nvidia.problems() == [None] * 3 + ["Lost"] + [None] * 4
    host.fault(SLOTS[3], "clear")
    nvidia.wait_for([None] * 8)


def test_a_call_that_blocks_in_c_costs_one_gpu_without_piling_up_processes(simulate, scanner):
    host = simulate("l4:3")
    before = set(children(os.getpid()))
    workers = set()
    nvidia = scanner("nvidia", host, driver_timeout=1)
    assert nvidia.problems() == [None] * 3
    host.fault(SLOTS[1], "hang")
    while len(workers) < 4:  # Each recheck of the hung GPU is a new process.
        assert nvidia.problems() == [None, "Hung", None]
        alive = set(children(os.getpid())) - before
        workers |= alive
        assert len(alive) <= 2
    host.fault(SLOTS[1], "lost")
    with host.change() as machine:
        machine.cards[1].faults.remove("hang")
    nvidia.wait_for([None, "Lost", None])
    host.fault(SLOTS[1], "clear")
    assert nvidia.problems() == [None] * 3


def test_a_worker_that_is_killed_from_outside_costs_no_gpu(simulate, scanner):
    nvidia = scanner("nvidia", simulate("l4:2"))
    before = set(children(os.getpid()))
    nvidia.scan()
    (worker,) = set(children(os.getpid())) - before
    os.kill(worker, signal.SIGKILL)
    assert nvidia.problems() == [None, None]


OPTIONAL = {
    "nvmlDeviceGetMemoryInfo": "memory_mib",
    "nvmlDeviceGetSerial": "serial",
    "nvmlDeviceGetUUID": "uuid",
    "nvmlDeviceGetName": "product_name",
    "nvmlDeviceGetArchitecture": "architecture",
    "nvmlDeviceGetCudaComputeCapability": "compute_capability",
    "nvmlDeviceGetPlatformInfo": "chassis_serial",
    "nvmlDeviceGetNvLinkState": "link_group",
    "nvmlSystemGetDriverVersion": "driver_version",
    "nvmlSystemGetCudaDriverVersion": "compute_api_version",
    # These have another source, or no field of their own.
    "nvmlDeviceGetMinorNumber": None,
    "nvmlDeviceGetGpuFabricInfoV": None,
    "nvmlDeviceGetNvLinkRemoteDeviceType": "link_group",
    "nvmlDeviceGetBrand": None,
    "nvmlDeviceGetAddressingMode": None,
    "nvmlDeviceGetMigMode": None,
}


@pytest.mark.parametrize(("function", "field"), OPTIONAL.items())
def test_an_unsupported_query_leaves_only_its_own_value_unknown(simulate, scanner, function, field):
    host = simulate("gb200:2")
    with host.change() as machine:
        machine.nvml[function] = machine.cards[0].nvml[function] = NOT_SUPPORTED
    gpu = scanner("nvidia", host).scan()[0]
    fields = {*OPTIONAL.values(), "fabric_clique"} - {None}
    assert {name for name in fields if getattr(gpu, name) is None} == {field} - {None}
    assert gpu.problem is None
    assert gpu.nodes == ("/dev/nvidia0",)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        ("nvmlDeviceGetUUID", "DriverUnusable"),
        ("nvmlDeviceGetMigMode", "DriverUnusable"),
        ("nvmlDeviceGetSerial", None),
    ],
)
def test_an_unknown_error_takes_a_gpu_out_only_if_the_query_is_vital(simulate, scanner, function, problem):
    host = simulate("h100:2")
    with host.change() as machine:
        machine.cards[0].nvml[function] = UNKNOWN
    assert scanner("nvidia", host).problems() == [problem, None]


def test_a_gpu_that_lacks_nvidia_uvm_is_unusable_but_identified(simulate, scanner):
    (gpu,) = scanner("nvidia", simulate("h100", uvm_loaded=False)).scan()
    assert gpu.serial
    assert "modprobe nvidia-uvm" in gpu.problem.message


def test_a_new_time_on_the_driver_link_is_not_a_rebind(simulate, scanner):
    host = simulate("l4")
    nvidia = scanner("nvidia", host)
    before = nvidia.scan()
    # Sysfs does this whenever the link drops out of the inode cache.
    os.utime(host.root / "sys/bus/pci/devices" / SLOTS[0] / "driver", (1, 1), follow_symlinks=False)
    assert nvidia.scan() == before


def test_a_library_that_lacks_newer_symbols_still_gives_a_gpu(simulate, scanner):
    missing = ["nvmlDeviceGetPlatformInfo", "nvmlDeviceGetGpuFabricInfoV", "nvmlDeviceGetGpuFabricInfo"]
    (gpu,) = scanner("nvidia", simulate("gb200", missing_symbols=missing)).scan()
    assert gpu.problem is None
    assert gpu.chassis_serial is None
    assert gpu.fabric_clique is None
    assert gpu.memory_mib == 189471


@pytest.mark.parametrize(
    ("answers", "reason"),
    [({"nvmlInitWithFlags": DRIVER_NOT_LOADED}, "Driver Not Loaded"), ({"cards": ""}, "Not Found")],
)
def test_gpus_are_seen_with_the_reason_until_the_driver_works(simulate, scanner, answers, reason):
    host = simulate("l4:2", nvml=answers)
    nvidia = scanner("nvidia", host, driver_timeout=1)
    assert [reason in gpu.problem.message for gpu in nvidia.scan()] == [True, True]
    with host.change() as machine:
        machine.nvml = {}
    nvidia.wait_for([None, None])


def test_a_gpu_on_another_driver_or_none_is_seen_with_the_reason(simulate, scanner):
    host = simulate("l4:3")
    with host.change() as machine:
        machine.cards[0].driver = "vfio-pci"
        machine.cards[1].driver = None
    assert [gpu.problem and gpu.problem.message for gpu in scanner("nvidia", host).scan()] == [
        "the vfio-pci driver is bound; it needs nvidia",
        "no kernel driver is bound; it needs nvidia",
        None,
    ]


def test_only_gpus_with_active_links_between_them_share_a_link_group(simulate, scanner):
    host = simulate("h100:3,l4:5")
    with host.change() as machine:
        machine.cards[2].nvml["links_down"] = 1
        for one, other in ((3, 4), (4, 3), (5, 6), (6, 5)):
            machine.cards[one].nvml["peer.0"] = SLOTS[other]
    groups = [link_group(gpu) for gpu in scanner("nvidia", host).scan()]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 3, 3, 5, 5, 7]


def test_a_fabric_that_has_not_formed_gives_no_clique(simulate, scanner):
    host = simulate("gb200,h100")
    with host.change() as machine:
        machine.cards[0].nvml["fabric_state"] = 2
    assert [gpu.fabric_clique for gpu in scanner("nvidia", host).scan()] == [None, None]
