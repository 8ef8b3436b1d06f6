"""How an integrated GPU is recognized, and which DeviceClasses and GPUClasses select it."""

from dataclasses import replace

import pytest

from e2e.sandbox.names import INTEL, NEUTRAL, SLOTS
from gpuyard.allocator import device_classes
from gpuyard.domain import resourceslices
from gpuyard.domain.gpu import Gpu, Sharing
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.domain.pci import PciDevice
from gpuyard.vendors.registry import VENDORS, vendor_profiles

IN_THE_CPU = "0000:00:02.0"
INTEGRATED = Gpu("intel", PciDevice(IN_THE_CPU, 0x8086, 0xA780), integrated=True)
CARD = Gpu("intel", PciDevice(SLOTS[0], 0x8086, 0xE211), integrated=False, memory_mib=24576)


def devices(*gpus):
    return resourceslices.build_slices("node", vendor_profiles()["intel"], gpus)[0]["spec"]["devices"]


@pytest.mark.parametrize(
    ("address", "device_id", "memory", "integrated"),
    [
        (IN_THE_CPU, 0xFEFE, False, True),
        ("0000:00:02.1", 0xFEFE, False, True),
        (SLOTS[0], 0xFEFE, False, False),
        # A virtual machine may have either kind in any slot.
        (SLOTS[0], 0xA780, False, True),
        (IN_THE_CPU, 0x56A0, False, False),
        (IN_THE_CPU, 0xFEFE, True, False),
    ],
)
def test_an_integrated_gpu_is_recognized_without_asking_its_driver(
    simulate, scanner, address, device_id, memory, integrated
):
    host = simulate("b60")
    with host.change() as machine:
        card = machine.cards[0]
        card.address = address
        card.device_id = device_id
        if not memory:
            card.sysfs = {}
    assert [gpu.integrated for gpu in scanner("intel", host).scan()] == [integrated]


def test_an_integrated_gpu_is_listed_last():
    listed = [device["attributes"]["gpuyard.dev/integrated"] for device in devices(INTEGRATED, CARD)]
    assert listed == [{"bool": False}, {"bool": True}]


def test_only_intels_device_class_selects_an_integrated_gpu():
    card, integrated = devices(INTEGRATED, CARD)
    released = {name: value for name, value in card["attributes"].items() if "integrated" not in name}

    def classes(attributes):
        traits = device_classes.selector_attributes(INTEL, attributes)
        return [each.name for each in device_classes.whole_gpu_classes(VENDORS) if each.selects(traits)]

    assert classes(integrated["attributes"]) == [INTEL]
    assert classes(card["attributes"]) == classes(released) == [INTEL, NEUTRAL]


def test_every_intel_device_has_a_memory_capacity_even_when_shared():
    unknown = replace(CARD, memory_mib=None)
    assert [device["capacity"]["memory"] for device in devices(INTEGRATED, unknown)] == [{"value": "0"}] * 2
    (shared,) = devices(replace(INTEGRATED, sharing=Sharing(shares=4)))
    assert shared["capacity"]["memory"] == {"value": "0", "requestPolicy": {"default": "0"}}
    assert shared["attributes"]["gpuyard.dev/memoryMiB"] == {"int": 0}


@pytest.mark.parametrize(
    ("selector", "selected"),
    [({}, False), ({"matchLabels": {}}, False), ({"matchLabels": {"gpuyard.dev/vendor": "intel"}}, True)],
)
def test_a_gpu_class_selects_an_integrated_gpu_only_by_a_label(selector, selected):
    gpu_class = GpuClass("pool", {"selector": selector})
    labels = {"gpuyard.dev/vendor": "intel"}
    assert gpu_class.selects(labels)
    assert gpu_class.selects(labels | {"gpuyard.dev/integrated": "true"}) is selected
