"""What Intel's backend finds on a host."""

import os
import threading

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from gpuyard.kubeletplugin.discovery import identity_cache
from tests.support.intel_sysfs import write


def test_memory_that_cannot_be_read_is_the_models_or_unknown_but_never_zero(simulate, discover):
    host = simulate("flex170,b60,b60")
    with host.change() as machine:
        machine.cards[2].device_id = 0xE2FF
        for card in machine.cards:
            card.sysfs = {}
    gpus = discover("--host-root", host.root)["gpus"]
    assert [(gpu["memoryMiB"], gpu["memorySource"], gpu["usable"]) for gpu in gpus] == [
        (16384, "model", True),
        (24576, "model", True),
        (None, None, True),
    ]
    assert f"{SLOTS[2]}: memory unknown" in discover("--host-root", host.root, output="table")


@pytest.mark.parametrize(
    ("number", "serial"),
    [
        (0x0011223344AABBCC, "00-11-22-33-44-aa-bb-cc"),
        *((placeholder, None) for placeholder in (0, 2**64 - 1, 2**32 - 1, 0x000000FFFF000000)),
    ],
)
def test_a_pcie_serial_number_is_read_unless_it_is_a_placeholder(simulate, scanner, number, serial):
    host = simulate("b60")
    with host.change() as machine:
        machine.cards[0].device_serial = number
    (gpu,) = scanner("intel", host).scan()
    assert gpu.serial == serial
    assert gpu.identity == ("card" if serial else "slot")


@pytest.mark.parametrize(
    ("text", "serial"),
    [
        *((text, "0xf1e2d3c4b5a69788") for text in ("0xf1e2d3c4b5a69788", "\ufeffF1E2D3C4B5A69788\r")),
        *((text, None) for text in ("0x" + "0" * 16, "f" * 16, "", "unknown", "1" * 17)),
    ],
)
def test_a_device_uid_is_the_serial_even_if_its_file_comes_late(simulate, scanner, text, serial):
    host = simulate("b60:2")
    intel = scanner("intel", host)
    with host.change() as machine:
        machine.cards[1].device_serial = 0x0011223344AABBCC
    before = intel.scan()
    with host.change() as machine:
        for card in machine.cards:
            card.sysfs["device_uid"] = text
    after = intel.scan()
    assert [gpu.serial for gpu in after] == [serial, "00-11-22-33-44-aa-bb-cc"]
    assert not any(map(identity_cache.is_replacement, before, after))


def test_a_partial_copy_of_sysfs_is_read_from_its_uevent_files(tmp_path, discover):
    uevent = "DRIVER=xe\nPCI_CLASS=30000\nPCI_ID=8086:9A49"
    write(
        tmp_path / "sys/bus/pci/devices/0000:00:02.0",
        {"vendor": "0x8086", "uevent": uevent, "drm/card0/dev": "226:0"},
    )
    (gpu,) = discover("--host-root", tmp_path)["gpus"]
    assert gpu["pciDeviceID"] == "0x9a49"
    assert gpu["kernelDriver"] == "xe"
    assert gpu["usable"] is True


def test_a_capability_list_that_loops_gives_no_serial(simulate, scanner):
    host = simulate("b60")
    config = bytes(0x100) + (0x0001 | 0x100 << 20).to_bytes(4, "little") + bytes(64)
    (host.root / "sys/bus/pci/devices" / SLOTS[0] / "config").write_bytes(config)
    assert scanner("intel", host).scan()[0].serial is None


def test_a_gpu_that_blocks_is_hung_until_it_answers_without_piling_up_threads(simulate, scanner):
    host = simulate("b60:2")
    config = host.root / "sys/bus/pci/devices" / SLOTS[0] / "config"
    config.unlink()
    os.mkfifo(config)
    intel = scanner("intel", host, driver_timeout=0.2)
    intel.wait_for(["Hung", None])
    before = set(threading.enumerate())
    assert intel.problems() == ["Hung", None]
    until("the new threads to end", lambda: set(threading.enumerate()) <= before, 10)
    config.write_bytes(b"")
    intel.wait_for([None, None])


def test_gpus_that_cannot_be_used_are_seen_with_the_reason(simulate, scanner):
    host = simulate("b60:3")
    host.fault(SLOTS[0], "hang")
    with host.change() as machine:
        machine.cards[1].driver = "xe-vfio-pci"
        machine.cards[2].drm = None
    messages = [gpu.problem.message for gpu in scanner("intel", host).scan()]
    assert messages == [
        "it is in survivability mode; flash its firmware",
        "the xe-vfio-pci driver is bound; it needs i915 or xe",
        "xe is bound but has made no DRM device",
    ]


def test_a_gpu_with_virtual_functions_is_partitioned(simulate, scanner):
    host = simulate("b60")
    with host.change() as machine:
        machine.cards[0].sysfs |= {
            "sriov_totalvfs": "7",
            "virtfn0/vendor": "0x8086",
            "sriov_drivers_autoprobe": "1",
        }
    (gpu,) = scanner("intel", host).scan()
    assert gpu.problem.kind == "Partitioned"
    assert gpu.details["sriov"] is True


def test_a_virtual_function_does_not_report_the_memory_of_its_model(simulate, scanner):
    host = simulate("b60")
    with host.change() as machine:
        machine.cards[0].sysfs = {"physfn/vendor": "0x8086"}
    (function,) = scanner("intel", host).scan()
    assert function.type == "vf"
    assert function.problem is None
    assert function.memory_mib is None


def test_an_npu_is_not_taken_for_a_gpu(simulate, scanner):
    host = simulate("b60:2")
    with host.change() as machine:
        for card, device_id in zip(machine.cards, (0x7D1D, 0x674C), strict=True):
            card.class_code = 0x1200
            card.device_id = device_id
    assert [gpu.address for gpu in scanner("intel", host).scan()] == [SLOTS[1]]


def test_only_an_administrator_gets_the_firmware_interface(simulate, scanner):
    intel = scanner("intel", simulate("flex170:2"))
    gpu = intel.scan()[1]
    ordinary, admin = (
        {n.path for n in intel.backend.device_edits(gpu, admin=a).nodes} for a in (False, True)
    )
    by_path = {f"/dev/dri/by-path/pci-{SLOTS[1]}-{kind}" for kind in ("card", "render")}
    assert ordinary == {"/dev/dri/card2", "/dev/dri/renderD129", *by_path}
    assert admin - ordinary == {"/dev/mei2"}
