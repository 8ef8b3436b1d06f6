"""Each simulated fault, as the kernel's log, sysfs and an unmodified pynvml show it, and what cures it."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.simulator.faults.table import FAULTS
from gpuyard.simulator.host import SimulatedHost
from gpuyard.simulator.machine import SETTINGS_FOLDER
from gpuyard.simulator.partitions import read_mig, write_mig

GPU, OTHER = SLOTS[:2]
XID = "NVRM: Xid (PCI:0000:18:00)"
READ_NVML = """
import ctypes, json, sys
from pynvml import *
nvmlInit()
gpu = nvmlDeviceGetHandleByIndex(0)
def field(number):
    return nvmlDeviceGetFieldValues(gpu, [number])[0].value.sllVal
def filled(call, structure):
    call(gpu, ctypes.byref(structure))
    return structure
fabric = lambda: filled(nvmlDeviceGetGpuFabricInfoV, c_nvmlGpuFabricInfo_v3_t())
sram = lambda: filled(nvmlDeviceGetSramEccErrorStatus, c_nvmlEccSramErrorStatus_v1_t())
print(json.dumps([eval(question) for question in sys.argv[1:]]))
"""


def nvml(host, *questions):
    env = os.environ | {"LD_LIBRARY_PATH": str(next(host.root.glob("usr/lib/*")))}
    return json.loads(subprocess.check_output([sys.executable, "-c", READ_NVML, *questions], env=env))


def records(host):
    lines = [line for line in (host.root / "dev/kmsg").read_text().splitlines() if not line.startswith(" ")]
    parts = (re.fullmatch(r"(\d+),(\d+),(\d+),-;([ -~]*)", line).groups() for line in lines)
    return [(int(priority), int(sequence), int(at), text) for priority, sequence, at, text in parts]


def logged_by(host, fault):
    before = len(records(host))
    host.fault(GPU, fault)
    return [text for *_, text in records(host)[before:]]


def xids(host):
    return [
        int(match[1]) for *_, text in records(host) if (match := re.match(r"NVRM: Xid .*?\): (\d+)", text))
    ]


def ask(host, request):
    (host.root / SETTINGS_FOLDER / "test.request").write_text(f"{request}\n")
    host.react()
    return (host.root / SETTINGS_FOLDER / "test.answer").read_text().strip()


def faults(host, index=0):
    return host.machine.cards[index].faults


def test_a_gpus_first_xid_comes_after_its_uuid_and_serial(simulate):
    host = simulate("h100")
    card = host.machine.cards[0]
    assert logged_by(host, "xid=13,gpc=2,tpc=5,pid=77,name=Train") == [
        f"NVRM: GPU at PCI:0000:18:00: {card.nvml['uuid']}",
        f"NVRM: GPU Board Serial Number: {card.nvml['serial']}",
        f"{XID}: 13, pid=77, name=Train, "
        "Graphics SM Warp Exception on (GPC 2, TPC 5, SM 0): Out Of Range Address",
    ]
    assert logged_by(host, "xid=94,gi=1,ci=0") == [
        "NVRM: Xid (PCI:0000:18:00 GPU-I:01 GPU-CI:00): 94, Contained: SM (0x1). RST: No, D-RST: No"
    ]


@pytest.mark.parametrize(
    ("gpu", "fault", "line"),
    [
        (
            "h100",
            "xid=95",
            f"{XID}: 154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
        ),
        ("h100", "xid=119,needs=reboot", "from 0x0 (None) to 0x2 (Node Reboot Required)"),
        ("h100", "xid=154,action=4", "from 0x0 (None) to 0x4 (Drain and Reset)"),
        ("gb200", "xid=149,fatal,link=8", f"{XID}: 149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x"),
        ("gb200", "xid=145", "RLW_RXPIPE Nonfatal XC0"),
        ("h100", r"xid=31,name=a\x2c b\x0a0123456789xyz", r"name=a, b\x0a0123456789, Ch "),
        ("h100", "lost", f"NVRM: GPU {GPU}: GPU has fallen off the bus."),
        (
            "h100",
            "off-bus",
            rf"The NVIDIA GPU {GPU}\x0aNVRM: (PCI ID: 10de:2330) installed in this system has\x0a",
        ),
        ("h100", "init-failed", f"NVRM: GPU {GPU}: RmInitAdapter failed! (0x"),
        (
            "h100",
            "sxid=20034,fatal,link=3",
            "nvidia-nvswitch0: SXid (PCI:0000:00:03.0): 20034, Fatal, Link 03 ",
        ),
        ("h100", "aer-fatal", f"nvidia {GPU}: PCIe Bus Error: severity=Uncorrectable (Fatal), type="),
        ("h100", "nic-power", "Detected insufficient power on the PCIe slot (27W)"),
        ("b60", "job-timeout,pid=9,name=app", "flags=0x0 in app [9]"),
        ("b60", "gt-reset", f"xe {GPU}: [drm] GT0: reset done"),
        ("b60", "reset-failed", f"xe {GPU}: [drm] *ERROR* GT0: reset failed (-ETIMEDOUT)"),
        ("b60", "wedged", f"CRITICAL: Xe has declared device {GPU} as wedged."),
        (
            "flex170",
            "job-timeout,pid=9,name=app",
            f"i915 {GPU}: [drm] GPU HANG: ecode 12:1:85dffffb, in app [9]",
        ),
        ("flex170", "reset-failed", "Failed to reset chip"),
    ],
)
def test_a_fault_is_logged_in_its_drivers_words(simulate, gpu, fault, line):
    assert line in "\n".join(logged_by(simulate(gpu), fault))


def test_records_have_rising_numbers_and_the_hosts_uptime(simulate):
    host = simulate("l4")
    host.fault(GPU, "aer-correctable")
    before = time.monotonic_ns() // 1000
    host.log("flood", count=2500)
    host.log("forged", from_user=True)
    priorities, sequences, times, _ = zip(*records(host), strict=True)
    assert list(sequences) == list(range(len(sequences)))
    assert list(times) == sorted(times)
    assert before <= times[-2501] <= times[-1] <= time.monotonic_ns() // 1000
    assert [priority // 8 for priority in priorities[-2:]] == [0, 1]


def test_a_fault_can_show_only_in_the_log_or_only_outside_it(simulate):
    host = simulate("h100")
    host.fault(GPU, "xid=119,log-only")
    assert (xids(host), host.machine.cards[0].xids, faults(host)) == ([119], [], [])
    assert logged_by(host, "xid=48,silent") == []
    assert (host.machine.cards[0].xids, faults(host)) == ([48], ["reset"])


def test_nvml_shows_the_faults_of_memory_links_and_clocks(simulate):
    host = simulate("h100")
    expected = {
        "remapped-rows=600": ("nvmlDeviceGetRemappedRows(gpu)[1]", 0, 600),
        "remap-pending": ("nvmlDeviceGetRemappedRows(gpu)[2]", 0, 1),
        "repair-pending": ("nvmlDeviceGetRepairStatus(gpu)", [0, 0], [1, 0]),
        "sram-threshold": ("sram().bThresholdExceeded", 0, 1),
        "nvlink-down=2": ("[nvmlDeviceGetNvLinkState(gpu, n) for n in (1, 2)]", [1, 1], [1, 0]),
        "fabric-degraded": ("fabric().healthSummary, fabric().healthMask & 3", [1, 2], [3, 1]),
        "pcie-replays=40": ("nvmlDeviceGetPcieReplayCounter(gpu)", 0, 40),
        "power-brake": (
            "nvmlDeviceGetCurrentClocksEventReasons(gpu), field(271) < field(271)",
            [1, 0],
            [0x88, 1],
        ),
        "hw-thermal,past=30": ("field(270)", 0, 30 * 10**9),
        "xid=79,needs=reboot": ("field(230)", 0, 2),
    }
    questions, healthy, faulty = map(list, zip(*expected.values(), strict=True))
    assert nvml(host, *questions) == healthy
    for fault in expected:
        host.fault(GPU, fault)
    assert nvml(host, *questions) == faulty
    host.fault(GPU, "clear")
    assert nvml(host, "0 < field(271) == field(271)") == [True]


def test_nvml_does_not_list_a_gpu_that_failed_to_start(simulate):
    host = simulate("l4:2")
    host.fault(GPU, "init-failed")
    assert nvml(host, "nvmlDeviceGetCount()", "nvmlDeviceGetPciInfo(gpu).bus") == [1, 0x19]
    assert (host.root / "sys/bus/pci/devices" / GPU / "driver").resolve().name == "nvidia"


def test_sysfs_shows_the_faults_of_the_pcie_link(simulate):
    host = simulate("h100")
    host.fault(GPU, "pcie-width=8")
    host.fault(GPU, "aer-correctable=3")
    card = host.root / "sys/bus/pci/devices" / GPU
    assert [(card / f"{which}_link_width").read_text() for which in ("current", "max")] == ["8\n", "16\n"]
    assert (card / "aer_dev_correctable").read_text().endswith("\nTOTAL_ERR_COR 3\n")
    assert (card / "aer_dev_fatal").read_text().endswith("\nTOTAL_ERR_FATAL 0\n")


def test_only_the_infiniband_port_next_to_the_gpu_fails(simulate):
    host = simulate("h100:4")
    nics = host.root / "sys/class/infiniband"

    def read(file):
        return [path.read_text().strip() for path in sorted(nics.glob(f"*/ports/1/{file}"))]

    assert (nics / "mlx5_1/device").resolve().parent == (
        host.root / "sys/bus/pci/devices" / SLOTS[3]
    ).resolve().parent
    assert read("state") == ["4: ACTIVE", "4: ACTIVE", "1: DOWN"]
    for fault in ("ib-slow", "ib-flap=2", "ib-errors=7,counter=rnr_nak_retry_err"):
        host.fault(SLOTS[3], fault)
    host.fault(GPU, "ib-down")
    assert read("phys_state") == ["2: Polling", "5: LinkUp", "3: Disabled"]
    assert read("rate")[1] == "200 Gb/sec (2X NDR)"
    assert read("counters/link_downed") == ["1", "2", "0"]
    assert read("hw_counters/rnr_nak_retry_err") == ["0", "7", "0"]
    host.fault(GPU, "clear")
    assert read("state") == ["4: ACTIVE", "4: ACTIVE", "1: DOWN"]


@pytest.mark.parametrize(
    ("fault", "after_reset", "after_reboot"),
    [
        ("xid=119", [], []),
        ("xid=119,needs=reboot", ["reboot"], []),
        ("xid=119,survives=reset", ["reset"], []),
        ("xid=119,survives=reboot", ["reset"], ["reset"]),
        ("remap-pending", [], []),
        ("pcie-width=4", ["pcie-width"], []),
        ("sram-threshold", ["sram-threshold"], ["sram-threshold"]),
    ],
)
def test_each_fault_has_its_cure(simulate, fault, after_reset, after_reboot):
    host = simulate("h100")
    host.fault(GPU, fault)
    assert ask(host, f"reset {GPU}") == "ok"
    assert faults(host) == after_reset
    host.reboot()
    assert faults(host) == after_reboot


def test_a_lost_gpu_cannot_be_reset(simulate):
    host = simulate("h100")
    host.fault(GPU, "lost")
    assert ask(host, f"reset {GPU}").endswith("GPU is lost")
    host.reboot()
    assert faults(host) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the root folder needs root")
def test_systemctl_in_the_hosts_root_only_asks_for_a_reboot(simulate):
    host = simulate("b60", reboot_requests=0)
    boot_id = host.machine.boot_id
    subprocess.run(["chroot", host.root, "/usr/bin/systemctl", "reboot"], check=True)
    host.react()
    assert (host.machine.reboot_requests, host.machine.boot_id) == (1, boot_id)


def test_a_reboot_begins_a_new_log_in_which_a_lasting_defect_shows_again(simulate):
    host = simulate("h100")
    host.fault(GPU, "xid=13")
    host.fault(GPU, "xid=48,survives=reboot")
    host.reboot()
    assert records(host)[0][1:3] == (0, 0)
    assert xids(host) == [48, 154]


def test_a_fault_can_come_back_some_time_after_its_cure(simulate):
    host = simulate("h100")
    host.fault(GPU, "xid=95,returns=1")
    host.reboot()
    assert (faults(host), xids(host)) == ([], [])
    until("the fault to come back", lambda: host.react() or faults(host) == ["reset"])
    assert xids(host) == [95, 154]


def test_a_card_takes_its_identity_and_its_own_defects_to_another_host(simulate, scanner, gpuyard):
    one, other = simulate("h100:2"), simulate("l4:2")
    write_mig(one.root, GPU, [(9, 0, [3])])
    for fault in ("remap", "ecc", "xid=48,survives=reboot", "aer-correctable"):
        one.fault(GPU, fault)
    nvidia = scanner("nvidia", other)
    moved, stays = one.machine.cards[0].nvml["serial"], nvidia.scan()[0].serial
    done = gpuyard("simulate", "swap", one.root, "--gpu", GPU, "--with", OTHER, "--on", other.root)
    assert (done.returncode, done.stderr) == (0, "")
    assert [gpu.serial for gpu in nvidia.scan()] == [stays, moved]
    assert (faults(other, 1), other.machine.cards[1].counters) == (["remap", "reset"], {})
    assert any(text.endswith(f"Serial Number: {moved}") for *_, text in records(other))
    assert (faults(one), read_mig(one.root, GPU)) == ([], {})


def test_two_cards_of_one_host_and_of_two_vendors_can_be_exchanged(simulate, scanner):
    host = simulate("l4,b60")
    nvidia, intel = scanner("nvidia", host), scanner("intel", host)
    serial = nvidia.scan()[0].serial
    host.swap(GPU, OTHER)
    until(
        "the GPU in its new slot", lambda: [(g.address, g.serial) for g in nvidia.scan()] == [(OTHER, serial)]
    )
    assert [gpu.address for gpu in intel.scan()] == [GPU]


def test_a_new_card_has_a_new_identity_and_no_fault(simulate, scanner, gpuyard):
    host = simulate("h100")
    nvidia = scanner("nvidia", host)
    [old] = nvidia.scan()
    host.fault(GPU, "remap")
    assert gpuyard("simulate", "swap", host.root, "--gpu", GPU, "--new").returncode == 0
    [new] = nvidia.scan()
    assert (new.product_name, faults(host)) == (old.product_name, [])
    assert not {new.serial, new.uuid} & {old.serial, old.uuid}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("xid", "xid takes a number from 1 to 999"),
        ("xid=13,ci=0", "needs gi=G"),
        ("xid=13,colour=red", "'colour' is not an option of xid"),
        ("lost=1", "lost takes no value"),
        ("lost,survives=all", "survives takes reset or reboot"),
        ("ib-dwon", "did you mean ib-down?"),
        ("ib-down", "has no InfiniBand port"),
        ("sxid=20034", "not behind an NVSwitch"),
        ("wedged", "is not on xe"),
    ],
)
def test_a_bad_fault_is_refused_and_changes_nothing(simulate, fault, message):
    host = simulate("l4")
    before = host.machine, records(host)
    with pytest.raises(GpuyardError, match=re.escape(message)):
        host.fault(GPU, fault)
    assert (host.machine, records(host)) == before


def test_a_host_that_a_release_stored_gets_a_log_with_its_first_fault(tmp_path):
    (tmp_path / ".simulator").mkdir()
    shutil.copy(Path(__file__).parents[1] / "stored/v1/node/machine.json", tmp_path / ".simulator")
    host = SimulatedHost(tmp_path)
    host.fault(GPU, "xid=31")
    assert xids(host) == [31]


def test_the_command_and_the_reference_page_name_every_fault(gpuyard):
    listing = gpuyard("simulate", "faults").stdout
    page = (Path(__file__).parents[2] / "docs/reference/discover-and-simulate.md").read_text()
    assert [name for name in FAULTS if f"\n  {name}" not in listing or f"`{name}" not in page] == []
