"""Lines of the kernel's log, written from the drivers' formats, and the real logs in ../shared."""

from pathlib import Path

import pytest

REAL_LOGS = Path(__file__).parents[3] / "shared/data/kernel-logs"

GPU = "0000:3b:00.0"
PORT = "0000:3a:01.0"
UUID = "GPU-11111111-2222-3333-4444-555555555555"
FATAL_LINK = "NETIR_LINK_EVT Fatal XC0 i0 Link 03 (0x025001c6 0x00000000 0x00000000)"
MILD_LINK = "RLW_RXPIPE Nonfatal XC0 i0 Link 03 (0x00000004 0x00000001 0x00000000)"
PROBE_OFF_BUS = (
    f"NVRM: The NVIDIA GPU {GPU}\nNVRM: (PCI ID: 10de:2330) installed in this system has\n"
    "NVRM: fallen off the bus and is not responding to commands."
)


def xid_line(xid, detail="Ch 00000008", address=GPU, name=None, pid=4242, instance=""):
    process = "" if name is None else f"pid={pid}, name={name}, "
    return f"NVRM: Xid (PCI:{address[:-2]}{instance}): {xid}, {process}{detail}"


def sxid_line(sxid, detail):
    return f"nvidia-nvswitch1: SXid (PCI:0000:c1:00.0): {sxid}, {detail}"


def bus_error(severity, address=GPU, driver="nvidia"):
    return f"{driver} {address}: PCIe Bus Error: severity={severity}, type=Transaction Layer, (Receiver ID)"


def kmsg(text, sequence=0, seconds=0, priority=4):
    escaped = "".join(chr(b) if 32 <= b < 127 and b != 92 else f"\\x{b:02x}" for b in text.encode())
    return f"{priority},{sequence},{int(seconds * 1e6)},-;{escaped}\n"


def real_log(name):
    if not REAL_LOGS.is_dir():
        pytest.skip("the real kernel logs in ../shared are absent")
    return REAL_LOGS / name
