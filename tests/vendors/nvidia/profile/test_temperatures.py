"""A GPU's own temperature limits and its fabric, as the drivers give them."""

from dataclasses import replace

from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.partitioning import Partitioning
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.health import fabric, rules

NOT_UP = "its NVLink fabric is not up: its registration {}; if that lasts, check the fabric manager"


def messages(discover, host):
    gpus = discover("--host-root", host.root)["gpus"]
    return [gpu["problem"] and gpu["problem"]["message"] for gpu in gpus]


def host_with(simulate, cases):
    """Return a host with one GPU for each case, which is a model, NVML's answers and a message."""
    host = simulate(",".join(model for model, _, _ in cases))
    with host.change() as machine:
        for card, (_, answers, _) in zip(machine.cards, cases, strict=True):
            card.nvml |= answers
    return host


def test_discover_holds_each_nvidia_gpu_to_its_own_limits(simulate, discover):
    cases = [
        ("a100", {"temperature": 88, "field.82": 95}, None),
        ("a100", {"temperature": 90}, "its core reached 90 °C, and the card's own limit is 89 °C"),
        ("a100", {"field.82": 96}, "its memory reached 96 °C, and the card's own limit is 95 °C"),
        ("h100", {"temperature": 88}, None),
        ("h100", {"temperature": 89}, "its core reached 89 °C, and the card's own limit is 89 °C"),
        ("l4", {"temperature": 99, "temperature_threshold.1": 2**32 - 2}, None),
        ("l4", {"temperature": 101}, "its core reached 101 °C, and the threshold is 100 °C"),
    ]
    assert messages(discover, host_with(simulate, cases)) == [message for _, _, message in cases]


def test_discover_holds_an_intel_gpu_to_its_critical_temperature(simulate, discover):
    host = simulate("b60:2")
    with host.change() as machine:
        for card, celsius in zip(machine.cards, (70, 96), strict=True):
            files = {"temp2_input": celsius, "temp2_max": 60, "temp2_crit": 95}
            card.sysfs |= {f"hwmon/hwmon{card.drm}/{name}": str(n * 1000) for name, n in files.items()}
    assert messages(discover, host) == [None, "its core reached 96 °C, and the card's own limit is 95 °C"]


def test_discover_waits_for_a_fabric_only_where_there_is_one(simulate, discover):
    cases = [
        ("h100", {"fabric_state": 0}, None),
        ("h100", {"fabric_state": 1}, NOT_UP.format("has not started")),
        ("h100", {"fabric_state": 2}, NOT_UP.format("is in progress")),
        ("gb200", {"fabric_status": 23}, NOT_UP.format("has failed")),
    ]
    assert messages(discover, host_with(simulate, cases)) == [message for _, _, message in cases]


def test_a_gpu_in_mig_mode_does_not_wait_for_a_fabric_that_it_never_joins():
    gpu = Gpu(
        "nvidia",
        PciDevice("0000:18:00.0", 0x10DE),
        partitioning=Partitioning("MIG", enabled=True),
        problem=Unavailability(UnavailableReason.PARTITIONED, "MIG mode is on"),
        fabric_obstacle="its registration is in progress",
    )
    assert fabric.with_fabric_problem(gpu) == gpu
    whole = replace(gpu, partitioning=None, problem=None)
    assert fabric.with_fabric_problem(whole).problem.kind == "FabricNotReady"


def test_the_lower_of_the_two_limits_counts_until_the_gpu_is_five_degrees_below_it():
    def hot(readings, threshold):
        record = rules.GpuHealth()
        settings = AgentConfig(core_temperature_threshold=threshold)
        found = []
        for celsius in readings:
            values = {"core_temperature": celsius, "core_temperature_limit": 89}
            gpu = Gpu("nvidia", PciDevice("slot", 1))
            moment = rules.CheckTime(1, "boot")
            record = rules.after_check(record, gpu, values, {}, settings, moment)
            found.append(bool(record.faults))
        return found

    assert hot([88, 89, 85, 84], 100) == hot([80, 81, 76, 75], 80) == [False, True, True, False]
