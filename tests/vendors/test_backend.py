"""What the backends measure."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from gpuyard.vendors.nvidia.hardware.nvml.child.sensors import _fields


def test_nvml_is_read_in_base_units(simulate, scanner):
    host = simulate("h100")
    with host.change() as machine:
        machine.cards[0].nvml |= {
            "utilization": 60,
            "energy": 5 * 10**12,
            "clock_reasons": 0x24,
            "field.138": 3,
        }
        machine.cards[0].nvml |= {"field.161": 2, "violation.1": 2 * 10**9, "memory_used": 2**30}
    (full,) = scanner("nvidia", host).measure()
    wanted = {
        "busy": 0.6,
        "energy": 5e9,
        "power": 70,
        "power_limit": 700,
        "core_clock": 345e6,
        "link_sent": 3072,
    }
    wanted |= {"power_throttled": 1, "heat_throttled": 1, "otherwise_throttled": 0, "heat_throttled_for": 2}
    assert (
        full.items() >= (wanted | {"link_replays": 2 * 18, "memory_used": 2**30, "xids_watched": 1}).items()
    )


def test_what_a_gpu_does_not_measure_is_absent(simulate, scanner):
    host = simulate("geforce")
    with host.change() as machine:
        machine.cards[0].nvml = {"uuid": "GPU-1", "field.82": 0, "nvmlDeviceRegisterEvents": 3}
    (bare,) = scanner("nvidia", host).measure()
    assert bare == {"core_temperature": 35, "xids_watched": 0}


def test_an_older_library_gives_what_it_has(simulate, scanner):
    missing = ["nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetFieldValues", "nvmlEventSetCreate"]
    (values,) = scanner("nvidia", simulate("h100", missing_symbols=missing)).measure()
    assert values["memory_used"] == 468 * 2**20
    assert values["xids_watched"] == 0
    assert not values.keys() & {"memory_reserved", "memory_temperature", "reset_wanted"}


def test_a_gpu_is_lost_for_as_long_as_a_sensor_says_so(simulate, scanner):
    host = simulate("l4:2")
    nvidia = scanner("nvidia", host)
    with host.change() as machine:
        machine.cards[0].nvml["nvmlDeviceGetPowerUsage"] = 15
    assert nvidia.problems() == nvidia.problems() == ["Lost", None]
    with host.change() as machine:
        del machine.cards[0].nvml["nvmlDeviceGetPowerUsage"]
    assert [gpu.product_name for gpu in nvidia.scan()] == ["NVIDIA L4"] * 2


def test_i915s_first_sample_has_only_what_its_files_give(simulate, scanner):
    (values,) = scanner("intel", simulate("flex170")).measure()
    assert values["core_temperature"] == 40
    assert values["core_clock"] == 4e8
    assert values["power_limit"] == 150
    assert values["energy"] == 1000
    assert not values.keys() & {"power", "busy", "memory_temperature"}


def test_hwmon_labels_count_before_channel_numbers(simulate, scanner):
    host = simulate("b60")
    labelled = {"temp2_label": "vram", "temp3_label": "pcie", "temp5_label": "pkg", "temp5_input": "61500"}
    with host.change() as machine:
        machine.cards[0].sysfs |= {f"hwmon/hwmon1/{name}": value for name, value in labelled.items()}
    (values,) = scanner("intel", host).measure()
    assert values["core_temperature"] == 61.5
    assert values["memory_temperature"] == 40
    assert values["heat_throttled"] == 0


def test_a_suspended_intel_gpu_is_not_woken(simulate, scanner):
    host = simulate("b60")
    with host.change() as machine:
        machine.cards[0].sysfs["power/runtime_status"] = "suspended"
    assert scanner("intel", host).measure() == [{"survivability": 0, "asleep": 1}]


@pytest.mark.timeout(60)
def test_an_intel_sensor_that_blocks_is_a_hang_of_that_gpu_only(simulate, scanner):
    host = simulate("b60:2")
    (file,) = host.root.glob(f"sys/bus/pci/devices/{SLOTS[0]}/hwmon/*/temp2_input")
    file.unlink()
    os.mkfifo(file)
    intel = scanner("intel", host, driver_timeout=0.5)
    intel.wait_for(["Hung", None])
    with file.open("w") as blocked:
        file.unlink()
        blocked.write("40000")
    until("it to answer", lambda: intel.problems() == [None, None])


def test_a_field_of_each_type_reads_as_pynvml_lays_it_out(monkeypatch):
    """The simulator gives only one of the types."""
    values = {"dVal": 1.5, "uiVal": 2**32 - 1, "ulVal": 2**63 + 1, "ullVal": 2**64 - 1}
    values |= {"sllVal": -(2**40), "siVal": -7, "usVal": 2**16 - 1}
    asked = [(100 + number, 2**32 - 1 - number) for number in range(len(values) + 2)]

    def answer(_, count, fields):
        assert [(field.fieldId, field.scopeId) for field in fields[:count]] == asked
        for kind, (member, value) in enumerate(values.items()):
            fields[kind].valueType = kind
            setattr(fields[kind].value, member, value)
        fields[-2].valueType = len(values)
        fields[-1].nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED
        return pynvml.NVML_SUCCESS

    monkeypatch.setattr(pynvml, "nvmlLib", SimpleNamespace(nvmlDeviceGetFieldValues=answer))
    assert _fields(None, asked) == [*values.values(), None, None]
