"""`gpuyard selftest` on simulated hosts."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.cli.gpuyard.selftest.compare import compare_sensors
from gpuyard.cli.gpuyard.selftest.containers import check_files
from gpuyard.domain.container_edits import ContainerEdits, DeviceNode, Hook, Mount
from gpuyard.domain.telemetry import Measure
from gpuyard.simulator import partitions, replay_capture
from gpuyard.vendors import registry
from gpuyard.vendors.hardware.host import Host
from tests.cli.gpuyard.selftest_support import (
    as_in_a_container,
    edit_report,
    having,
    install_xpu_smi,
    selftest,
)


def contents(root):
    paths = (path for path in root.rglob("*") if not path.is_dir())
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in paths}


def test_a_healthy_host_passes_every_check_without_being_changed(simulate, gpuyard):
    host = simulate("h100:2,a100,flex170", driver_root="/run/nvidia/driver")
    partitions.write_mig(host.root, SLOTS[2], [(9, 0, [3])])
    before = contents(host.root)
    report = selftest(gpuyard, host.root)
    assert report["passed"]
    assert contents(host.root) == before
    passed = {(c["vendor"], c["check"]) for c in report["checks"] if c["result"] == "passed"}
    nvidia = ("scan", "driver", "discovery", "sensors", "injection", "cuda", "peer-to-peer", "cdi")
    assert passed == {("nvidia", n) for n in nvidia} | {("intel", n) for n in ("scan", "driver", "cdi")}
    skip = "xpu-smi is not installed, so there is nothing to compare with"
    assert ("discovery", None, skip) in having(report, "skipped")
    assert all(len(seconds) >= 2 for seconds in report["scanSeconds"].values())


def test_each_difference_from_nvidia_smi_is_named(simulate, gpuyard):
    host = simulate("h100,a100,l4")
    partitions.write_mig(host.root, SLOTS[1], [(9, 0, [3])])
    with host.change() as machine:
        # NVML fails these calls, and nvidia-smi still has the values.
        machine.cards[0].nvml |= {"nvmlDeviceGetVbiosVersion": 3, "nvmlDeviceGetPowerUsage": 3}
        machine.cards[1].nvml["nvmlDeviceGetGpuInstances"] = 4
    edit_report(
        host,
        ("<serial>[0-9]+", "<serial>42"),
        ("81559 MiB", "81000 MiB"),
        ("35 C", "60 C"),
        ("<dram_correctable>0", "<dram_correctable>1"),
        *[(f"00000000:{SLOTS[2][5:].upper()}", "00000000:77:00.0")] * 2,
    )
    serial = host.machine.cards[0].nvml["serial"]
    assert having(selftest(gpuyard, host.root), "failed") == {
        ("discovery", SLOTS[0], f"serial: gpuyard has {serial}, and nvidia-smi has 42"),
        ("discovery", SLOTS[0], "memory: gpuyard has 81559 MiB, and nvidia-smi has 81000 MiB"),
        ("discovery", SLOTS[0], "vbios version: gpuyard has none, and nvidia-smi has 96.00.A5.00.01"),
        ("sensors", SLOTS[0], "core temperature: gpuyard has 35 °C, and nvidia-smi has 60 °C"),
        ("sensors", SLOTS[0], "core temperature limit: gpuyard has 89 °C, and nvidia-smi has 114 °C"),
        ("sensors", SLOTS[0], "ecc corrected: gpuyard has 0, and nvidia-smi has 1"),
        ("sensors", SLOTS[0], "power: gpuyard has none, and nvidia-smi has 70 W"),
        ("discovery", SLOTS[1], "MIG devices: gpuyard has none, and nvidia-smi has 1/0 with 19968 MiB"),
        ("discovery", SLOTS[2], "gpuyard lists this GPU, and nvidia-smi does not"),
        ("discovery", "0000:77:00.0", "nvidia-smi lists this GPU, and gpuyard does not"),
    }


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "result"),
    [
        (Measure.CORE_TEMPERATURE, [50, 51], [54], "passed"),
        (Measure.CORE_TEMPERATURE, [50, 51], [55], "failed"),
        (Measure.POWER, [100, 600], [350], "passed"),
        (Measure.POWER, [70_000, 70_000], [70], "failed"),
        (Measure.BUSY, [0.5, 0.5], [0, 1], "passed"),
        (Measure.BUSY, [0, 0], [0.9, 1], "failed"),
        (Measure.PCIE_REPLAYS, [3, 5], [4], "passed"),
        (Measure.PCIE_REPLAYS, [3, 5], [6], "failed"),
    ],
)
def test_a_value_that_moves_agrees_if_the_ranges_meet(name, ours, theirs, result):
    inspector = SimpleNamespace(tool="the tool", shares_our_source=True)
    sides = ([{name: value} for value in side] for side in (ours, theirs))
    assert [outcome for outcome, _ in compare_sensors(inspector, *sides)] == [result]


def test_each_kind_of_defect_fails_its_own_check(simulate, gpuyard):
    host = simulate("l4:3")
    for slot, fault in zip(SLOTS, ("ecc", "lost", "miscompute"), strict=False):
        host.fault(slot, fault)
    (host.root / "dev/nvidia-uvm").unlink()
    failed = {(check, gpu): text for check, gpu, text in having(selftest(gpuyard, host.root), "failed")}
    assert failed.pop(("driver", SLOTS[0])).startswith("DoubleBitECC")
    assert failed.pop(("driver", SLOTS[1])).startswith("Lost")
    assert failed == {
        ("discovery", SLOTS[1]): "nvidia-smi cannot read it: the driver says: GPU is lost",
        ("cuda", None): f"a kernel on {SLOTS[2]} got 1 of 65536 words wrong",
        ("cdi", None): "/dev/nvidia-uvm does not exist",
    }


def test_each_file_of_a_spec_is_checked(simulate, tmp_path):
    host = Host(simulate("l4").root)

    inspector = registry.inspector("nvidia", host, registry.hardware_backend("nvidia", host))
    inspector.find_node = {"/dev/nvidia0": Path(os.devnull)}.get
    plain = tmp_path / "plain"
    plain.touch()
    edits = ContainerEdits(
        nodes=(DeviceNode("/dev/nvidia0", 195, 0), DeviceNode("/dev/nvidia-modeset", 195, 254)),
        mounts=(Mount(str(plain), "/a"), Mount(f"{tmp_path}/gone", "/b")),
        hooks=(Hook(str(plain), (), 1),),
        missing=("The host has no OpenCL.",),
    )
    assert check_files(inspector, [edits]) == [
        ("failed", "/dev/nvidia0 is device 1:3, and the spec has 195:0"),
        ("warning", "/dev/nvidia-modeset does not exist here, so its numbers cannot be checked"),
        ("failed", f"{tmp_path}/gone is to be mounted, and does not exist"),
        ("failed", f"the hook {plain} does not exist, or is not executable"),
        ("warning", "The host has no OpenCL."),
    ]


def test_in_a_container_the_gpus_that_it_was_not_given_are_skipped(simulate, gpuyard):
    host = simulate("h100:3")
    as_in_a_container(host, given=1)
    report = selftest(gpuyard, host.root)
    assert report["passed"]
    assert {gpu for check, gpu, _ in having(report, "skipped") if check == "driver"} == {SLOTS[0], SLOTS[2]}
    assert ("cuda", None, f"a kernel gave the right result on {SLOTS[1]}") in having(report, "passed")


def test_a_gpu_that_has_a_device_node_but_is_unknown_to_nvml_fails(simulate, gpuyard):
    host = simulate("h100:3")
    as_in_a_container(host, given=1)
    (host.root / "dev/nvidia2").touch()
    assert {(check, gpu) for check, gpu, _ in having(selftest(gpuyard, host.root), "failed")} == {
        ("driver", SLOTS[2])
    }


def test_a_host_with_no_gpu_fails(tmp_path, gpuyard):
    (tmp_path / "sys").mkdir()
    done = gpuyard("selftest", "--host-root", tmp_path)
    assert done.returncode == 1
    assert "No NVIDIA or Intel GPU is on the PCI bus." in done.stdout


def test_it_loads_no_module(simulate, gpuyard, running_kernel):
    host = running_kernel(simulate("l4", uvm_loaded=False, installed_modules=["nvidia-uvm"]))
    report = selftest(gpuyard, host.root)
    assert host.machine.modprobe_runs == 0
    assert host.machine.uvm_loaded is False
    assert {"discovery", "sensors"} <= {check for check, *_ in having(report, "passed")}
    assert any("nvidia-uvm" in check["message"] for check in report["checks"])


def test_a_driver_that_hangs_fails_at_the_deadline(simulate, gpuyard):
    host = simulate("l4")
    host.fault(SLOTS[0], "hang")
    failed = having(selftest(gpuyard, host.root, "--timeout=1"), "failed")
    assert failed == {("scan", None, "the selftest's 1 s ran out in this step")}


def test_intel_is_compared_with_either_version_of_xpu_smi(simulate, gpuyard):
    host = simulate("b60:3")
    devices = [
        {
            "device_id": n,
            "pci_bdf_address": SLOTS[n],
            "drm_device": f"/dev/dri/card{n + 1}",
            "pci_device_id": "0xe211",
        }
        for n in range(2)
    ]
    version_1 = [
        {"metrics_type": "XPUM_STATS_GPU_CORE_TEMPERATURE", "value": 41.0},
        {"metrics_type": "XPUM_STATS_MEMORY_TEMPERATURE", "value": 44.0},
    ]
    version_2 = {
        "temperature": {"gpu_core_celsius": {"tile_0": {"current": 71.0}}},
        "memory": {"used_mib": {"tile_0": {"current": 30}}},
    }
    install_xpu_smi(
        host,
        {
            "discovery -j": {"device_list": devices},
            "discovery -d 0 -j": {"memory_physical_size_byte": str(24400 * 2**20)},
            "stats -d 0 -j": {"tile_level": [{"tile_id": 0, "data_list": version_1}]},
            "discovery -d 1 -j": {"memory_physical_size_byte": 12 * 2**30},
            "stats -d 1 -j": version_2,
        },
    )
    report = selftest(gpuyard, host.root)
    assert having(report, "passed") >= {
        ("discovery", SLOTS[0], "the facts agree with xpu-smi (3 compared)"),
        ("sensors", SLOTS[0], "the readings agree with xpu-smi (2 compared)"),
    }
    assert having(report, "failed") == {
        ("discovery", SLOTS[1], "memory: gpuyard has 24480 MiB, and xpu-smi has 12288 MiB"),
        ("sensors", SLOTS[1], "core temperature: gpuyard has 40 °C, and xpu-smi has 71 °C"),
    }
    assert having(report, "warning") == {
        ("sensors", SLOTS[1], "memory used: gpuyard has none, and xpu-smi has 30 MiB"),
        ("discovery", SLOTS[2], "gpuyard lists this GPU, and xpu-smi does not"),
    }


def test_a_real_capture_agrees_with_its_replay(real_capture, gpuyard, tmp_path):
    host = replay_capture.create(tmp_path / "host", real_capture("gb200"))
    assert having(selftest(gpuyard, host.root), "failed") == set()
