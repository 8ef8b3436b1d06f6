"""The simulated host: what real libraries and programs see of it, and what it refuses."""

import os
import re
import subprocess
import sys

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost
from gpuyard.vendors.nvidia.hardware.capture.parser import parse_capture

LARGEST = "H100:100, l4:28"
WATCH = """
import sys
from pynvml import *
nvmlInit()
gpu, events = nvmlDeviceGetHandleByIndex(1), nvmlEventSetCreate()
nvmlDeviceRegisterEvents(gpu, nvmlEventTypeXidCriticalError, events)
print(nvmlDeviceGetPciInfo(gpu).busId, nvmlDeviceGetTemperature(gpu, 0), flush=True)
print(nvmlEventSetWait(events, 60000).eventData, nvmlDeviceGetTemperature(gpu, 0))
"""


def test_unmodified_pynvml_sees_faults_that_another_process_injects(simulate, gpuyard):
    host = simulate("h100:2")
    env = os.environ | {"LD_LIBRARY_PATH": str(next(host.root.glob("usr/lib/*")))}
    host.fault(SLOTS[1], "xid=13")
    with subprocess.Popen(
        [sys.executable, "-c", WATCH], stdout=subprocess.PIPE, text=True, env=env
    ) as watcher:
        assert watcher.stdout.readline() == "00000000:19:00.0 35\n"
        for fault in ("overheat", "XID=79"):
            assert gpuyard("simulate", "fault", host.root, "--gpu", "00000000:19:00.0", fault).returncode == 0
        assert watcher.stdout.readline() == "79 105\n"


def test_sysfs_follows_an_intel_gpus_faults(simulate):
    host = simulate("b60")
    card = host.root / "sys/bus/pci/devices" / SLOTS[0]
    host.fault(SLOTS[0], "overheat")
    assert (card / "hwmon/hwmon1/temp2_input").read_text() == "110000\n"
    host.fault(SLOTS[0], "lost")
    assert not card.exists()
    host.fault(SLOTS[0], "clear")
    assert (card / "hwmon/hwmon1/temp2_input").read_text() == "40000\n"


def test_nvidia_smi_prints_a_name_with_shell_or_xml_syntax_as_text(simulate):
    host = simulate("l4:2")
    name = "L4 '$(echo no)' <&>"
    with host.change() as machine:
        machine.cards[1].nvml["name"] = name
    listing, report = (
        subprocess.check_output([host.root / "usr/bin/nvidia-smi", *flags])
        for flags in (["-L"], ["-q", "-x"])
    )
    assert listing.decode().splitlines()[1] == f"GPU 1: {name} (UUID: {machine.cards[1].nvml['uuid']})"
    assert [(g.address, g.product_name) for g in parse_capture(report).gpus()][1] == (SLOTS[1], name)


def test_the_largest_host_has_distinct_addresses():
    assert len({card.address for card in models.machine(LARGEST, "a").cards}) == 128


def test_the_same_seed_gives_the_same_host():
    assert models.machine(LARGEST, "a") == models.machine(LARGEST, "a")


def test_another_seed_gives_other_serials():
    one, other = (models.machine(LARGEST, seed) for seed in ("a", "b"))
    assert not {card.nvml["serial"] for card in one.cards} & {card.nvml["serial"] for card in other.cards}


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ("h200:1", "the models are a100, h100"),
        ("h100:0", "1 or more"),
        ("h100:x", "'h100:x'"),
        ("l4:129", "128"),
    ],
)
def test_a_bad_list_of_gpus_is_refused(gpus, message):
    with pytest.raises(GpuyardError, match=message):
        models.machine(gpus, "")


@pytest.mark.parametrize(
    ("address", "fault", "message"),
    [
        (SLOTS[5], "lost", f"it has {SLOTS[0]}, {SLOTS[1]}"),
        (SLOTS[0], "melt", "is not a fault"),
        (SLOTS[1], "xid=79", "not an NVIDIA GPU"),
        (SLOTS[1], "hang", "not simulated"),
    ],
)
def test_a_fault_that_cannot_be_injected_is_refused(simulate, address, fault, message):
    with pytest.raises(GpuyardError, match=re.escape(message)):
        simulate("l4,flex170").fault(address, fault)


def test_a_folder_with_files_in_it_is_never_overwritten(tmp_path):
    (tmp_path / "precious").touch()
    with pytest.raises(GpuyardError, match="not an empty folder"):
        SimulatedHost.create(tmp_path, models.machine("b60", ""))
    assert [path.name for path in tmp_path.iterdir()] == ["precious"]


def test_a_missing_compiler_is_reported_before_anything_is_written(gpuyard, tmp_path):
    done = gpuyard(
        "simulate", "create", tmp_path / "host", "--gpus", "l4", env=os.environ | {"CC": "no-such-cc"}
    )
    assert "needs a C compiler" in done.stderr
    assert not (tmp_path / "host").exists()
