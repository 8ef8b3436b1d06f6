"""What the adapters measure."""

import os

import pynvml
import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from gpuyard.vendors.nvidia.hardware.nvml.child.sensors import _fields


def test_nvml_is_read_in_base_units_and_what_a_card_lacks_is_absent(simulate, scanner):
    host = simulate("h100,geforce")
    with host.change() as machine:
        machine.cards[0].nvml |= {
            "utilization": 60,
            "energy": 5 * 10**12,
            "clock_reasons": 0x24,
            "field.138": 3,
        }
        machine.cards[0].nvml |= {"field.161": 2, "violation.1": 2 * 10**9, "memory_used": 2**30}
        machine.cards[1].nvml = {"uuid": "GPU-1", "field.82": 0, "nvmlDeviceRegisterEvents": 3}
    full, bare = scanner("nvidia", host).measure()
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
    assert bare == {"core_temperature": 35, "xids_watched": 0}


def test_an_older_library_gives_what_it_has(simulate, scanner):
    missing = ["nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetFieldValues", "nvmlEventSetCreate"]
    (values,) = scanner("nvidia", simulate("h100", missing_symbols=missing)).measure()
    assert (values["memory_used"], values["xids_watched"]) == (468 * 2**20, 0)
    assert not values.keys() & {"memory_reserved", "memory_temperature", "reset_wanted"}


def test_a_card_that_is_lost_only_to_a_sensor_is_lost_and_is_known_again_afterwards(simulate, scanner):
    nvidia = scanner("nvidia", host := simulate("l4:2"))
    with host.change() as machine:
        machine.cards[0].nvml["nvmlDeviceGetPowerUsage"] = 15
    assert nvidia.problems() == nvidia.problems() == ["Lost", None]
    with host.change() as machine:
        del machine.cards[0].nvml["nvmlDeviceGetPowerUsage"]
    assert [gpu.product_name for gpu in nvidia.scan()] == ["NVIDIA L4"] * 2


def test_intels_labels_count_before_its_channel_numbers_and_a_sleeping_card_is_left_asleep(simulate, scanner):
    host = simulate("flex170,b60:2")
    with host.change() as machine:
        labelled = {
            "temp2_label": "vram",
            "temp3_label": "pcie",
            "temp5_label": "pkg",
            "temp5_input": "61500",
        }
        machine.cards[1].sysfs |= {f"hwmon/hwmon2/{name}": value for name, value in labelled.items()}
        machine.cards[2].sysfs["power/runtime_status"] = "suspended"
    i915, xe, asleep = scanner("intel", host).measure()
    assert (i915["core_temperature"], i915["core_clock"], i915["power_limit"], i915["energy"]) == (
        40,
        4e8,
        150,
        1000,
    )
    assert (xe["core_temperature"], xe["memory_temperature"], xe["heat_throttled"]) == (61.5, 40, 0)
    assert (asleep, i915.keys() & {"power", "busy", "memory_temperature"}) == (
        {"survivability": 0, "asleep": 1},
        set(),
    )


@pytest.mark.timeout(60)
def test_an_intel_sensor_that_blocks_is_a_hang_of_that_card_only(simulate, scanner):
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
    fields = (pynvml.c_nvmlFieldValue_t * (len(values) + 2))()
    for kind, (member, value) in enumerate(values.items()):
        fields[kind].valueType = kind
        setattr(fields[kind].value, member, value)
    fields[-2].valueType = len(values)
    fields[-1].nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED
    monkeypatch.setattr(pynvml, "nvmlDeviceGetFieldValues", lambda *_: fields)
    assert _fields(None, [(0, 0)] * len(fields)) == [*values.values(), None, None]
