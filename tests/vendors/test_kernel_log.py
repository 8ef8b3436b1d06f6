"""What each line of the kernel's log means, and that a process's name cannot change that."""

import random

import pytest

from gpuyard.api.health import MAX_EVIDENCE
from gpuyard.domain.health import GpuProcess
from gpuyard.domain.kernel_log.kmsg import parse_record
from gpuyard.vendors.kernel_log import KernelLogParser
from gpuyard.vendors.nvidia.profile.xids import incident
from tests.support.kernel_log import (
    FATAL_LINK,
    GPU,
    MILD_LINK,
    PORT,
    PROBE_OFF_BUS,
    UUID,
    bus_error,
    kmsg,
    sxid_line,
    xid_line,
)

XE = f"xe {GPU}: [drm] "
I915 = f"i915 {GPU}: [drm] "
TIMEOUT = f"{XE}GT0: Timedout job: seqno=9, lrc_seqno=9, guc_id=2, flags=0x0"
OFF_BUS = f"NVRM: GPU {GPU}: GPU has fallen off the bus."
NIC = "mlx5_core 0000:5c:00.0: "
HANG = ("EngineHang", "application", "RestartApplication")
WEDGED = ("Wedged", "hardware", "Reset")
LINK_DOWN = ("PCIeLinkDown", "hardware", "Reboot")


def found(*texts, apart=0):
    """Each text goes through the form that /dev/kmsg gives it."""
    parser = KernelLogParser()
    records = [parse_record(kmsg(text, n, n * apart).encode()[:-1]) for n, text in enumerate(texts)]
    return [each for record in records for each in parser.parse(record.text, record.seconds)]


def events(*texts, **timing):
    return [each.event for each in found(*texts, **timing)]


def meanings(*texts):
    return [(event.xid or event.kind, event.xid_class, event.action) for event in events(*texts)]


@pytest.mark.parametrize(
    ("line", "record"),
    [
        (rb"4,12,2500000,-;a\x0ab\x5cx41;c", (12, 2.5, "a\nb\\x41;c", True)),
        (rb"3,1,0,c,caller=T1;\xc3\xa9\xff", (1, 0, "é\ufffd", True)),
        (b"12,7,0,-;written by a program", (7, 0, "written by a program", False)),
        (b" DEVICE=+pci:0000:3b:00.0", None),
        (b" 4,12,0,-;indented", None),
    ],
)
def test_a_kmsg_record_is_unescaped_and_says_whose_it_is(line, record):
    assert parse_record(line) == record


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        (xid_line(13), (13, "application", "RestartApplication")),
        (xid_line(63), (63, "ignored", "None")),
        (xid_line(119), (119, "hardware", "Reset")),
        (xid_line(777), (777, None, "None")),
        (xid_line(149, FATAL_LINK), (149, "hardware", "Reset")),
        (xid_line(145, MILD_LINK), (145, None, "None")),
        (xid_line(94, "Contained: SM (0x1). RST: No, D-RST: No"), (94, "application", "RestartApplication")),
        (OFF_BUS, (79, "hardware", "Reboot")),
        (f"NVRM: GPU at {GPU} has fallen off the bus.", (79, "hardware", "Reboot")),
        (PROBE_OFF_BUS, (79, "hardware", "Reboot")),
        (f"NVRM: GPU {GPU}: RmInitAdapter failed! (0x62:0x40:1860)", ("InitFailed", None, "Reset")),
        (sxid_line(22003, "Fatal, Link 32 MINION"), ("SXid", "hardware", "Reboot")),
        (sxid_line(23017, "Fatal, unit"), ("SXid", "hardware", "Reboot")),
        (sxid_line(20034, "Fatal, Link 30 LTSSM Fault Up"), ("SXid", None, "Inspect")),
        (sxid_line(12028, "Non-fatal, Link 32 egress"), ("SXid", None, "None")),
        (f"{XE}Tile0: GT1: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=2", HANG),
        (f"{TIMEOUT} in no process [-1]", HANG),
        (f"{XE}GT0: reset started", ("DriverReset", None, "Validate")),
        (f"{XE}*ERROR* GT0: reset failed (-ETIMEDOUT)", WEDGED),
        (f"{XE}*ERROR* CRITICAL: Xe has declared device {GPU} as wedged.\nIOCTLs are blocked.", WEDGED),
        (f"{I915}GPU HANG: ecode 12:1:85dffffb", HANG),
        (f"{I915}Resetting rcs0 for preemption time out", HANG),
        (f"{I915}GT0: Resetting chip for stopped heartbeat on rcs0", ("DriverReset", None, "Validate")),
        (f"{I915}*ERROR* Failed to reset chip", WEDGED),
        (bus_error("Uncorrectable (Fatal)"), ("PCIeFatalError", "hardware", "Reboot")),
        (bus_error("Uncorrected (Non-Fatal)", driver="xe"), ("PCIeErrors", None, "Inspect")),
        (bus_error("Corrected"), ("PCIeErrors", "ignored", "None")),
        (f"pcieport {PORT}: AER: device recovery failed", ("PCIeErrors", None, "Inspect")),
        (f"pcieport {PORT}: DPC: containment event, status:0x1f01 source:0x0000", LINK_DOWN),
        (f"pcieport {PORT}: pciehp: Slot(4-1): Link Down", LINK_DOWN),
        (f"pciehp {PORT}:pcie204: Slot(4): Card not present", LINK_DOWN),
        (
            f"pci {GPU}: 126.024 Gb/s available PCIe bandwidth, limited by 16.0 GT/s PCIe x8 link at {PORT} "
            "(capable of 252.048 Gb/s with 16.0 GT/s PCIe x16 link)",
            ("PCIeLinkNarrow", "ignored", "None"),
        ),
        (
            f"{NIC}mlx5_pcie_event:299:(pid 7): Detected insufficient power on the PCIe slot (27W).",
            ("RDMAPortDegraded", None, "Inspect"),
        ),
        (
            f"{NIC}Port module event[error]: module 0, Cable error, High Temperature",
            ("RDMAPortDegraded", None, "Inspect"),
        ),
    ],
)
def test_each_line_has_its_kind_its_blame_and_its_action(text, meaning):
    assert meanings(text) == [meaning]
    assert meanings(f"audit: comm={text}") == meanings(f"x\n{text}") == []


@pytest.mark.parametrize(
    "text",
    [
        f"NVRM: The NVIDIA GPU {GPU} (PCI ID: 10de:2330)\nNVRM: installed in this system is not supported",
        "NVRM: fallen off the bus and is not responding to commands.",
        sxid_line(22003, "Severity 1 Engine instance 32 Sub-engine instance 00"),
        sxid_line(22003, "Data {0x10000000, 0x00000000}"),
        f"{XE}GT0: reset done",
        f"{I915}Resetting chip [7] context reset due to GPU hang",
        f"{I915}reset failed (x[7] context reset due to GPU hang",
        f"pcieport {PORT}: AER: device recovery successful",
        f"pcieport {PORT}: DPC: enabled with IRQ 26",
        f"pcieport {PORT}: pciehp: Slot(4): Link Down/Up ignored (recovered by DPC)",
        f"{NIC}Port module event: module 0, Cable plugged",
        f"pci {GPU}: 32.000 Gb/s available PCIe bandwidth, limited by 2.5 GT/s PCIe x16 link at {PORT} "
        "(capable of 252.048 Gb/s with 16.0 GT/s PCIe x16 link)",
    ],
)
def test_a_line_that_only_resembles_an_error_is_none(text):
    assert events(text) == []


@pytest.mark.parametrize(
    ("start", "process", "ids"),
    [
        ("(PCI:0000:3b:00): 31, pid=7, name=python3, ", GpuProcess(7, "python3"), ()),
        ("(PCI:0000:3b:00 GPU-I:05): 31, pid=7, ", GpuProcess(7, ""), (5,)),
        ("(PCI:0000:3b:00 GPU-I:00 GPU-CI:01): 31, ", None, (0, 1)),
        ("(PCI:0000:3b:00): 31, pid='<unknown>', name=<unknown>, ", None, ()),
        ("(0000:3b:00): 31, ", None, ()),
    ],
)
def test_every_drivers_form_of_an_xid_gives_its_process_and_its_instance(start, process, ids):
    (event,) = events(f"NVRM: Xid {start}Ch 00000008, intr 00000000")
    assert (event.address, event.xid, event.process, event.partition_ids) == (GPU, 31, process, ids)
    assert event.evidence.endswith("): 31, Ch 00000008, intr 00000000")


def test_an_xid_from_nvml_has_the_catalogues_action():
    actions = {xid: incident(GPU, xid).action for xid in (13, 48, 54, 63, 79, 142, 151)}
    assert list(actions.values()) == [
        "RestartApplication",
        "Reset",
        "Inspect",
        "None",
        "Reboot",
        "Inspect",
        "Reboot",
    ]


@pytest.mark.parametrize(
    ("xid", "detail", "action", "is_polled"),
    [
        (94, "Contained: SM (0x1). RST: Yes, D-RST: No", "Reset", False),
        (94, "Contained: SM (0x1). RST: No, D-RST: Yes", "Reset", True),
        (154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", "Reboot", True),
        (154, "GPU recovery action changed from 0x2 (Node Reboot Required) to 0x0 (None)", None, None),
    ],
)
def test_a_text_that_asks_for_a_recovery_is_a_fault_beside_its_xid(xid, detail, action, is_polled):
    requests = [
        (each.event.kind, each.event.action, each.is_polled) for each in found(xid_line(xid, detail))[1:]
    ]
    assert requests == ([("ResetRequired", action, is_polled)] if action else [])


def hostile_names():
    pieces = [
        ", ",
        "\n",
        "\r",
        "\x1b[2J",
        "\\x0a",
        "é",
        "name=",
        "pid=1, ",
        "): 79, ",
        " GPU-I:01",
        "] ",
        " [1]",
    ]
    pieces += [
        "RST: Yes",
        "D-RST: No",
        " Fatal XC0 i0",
        "A Nonfatal XC0",
        "NVRM: Xid (",
        " in ",
        "[1.000000] ",
    ]
    chance = random.Random(0)
    names = ["".join(chance.choices(pieces, k=chance.randint(1, 4))) for _ in range(400)]
    return [name.encode()[:15].decode(errors="ignore") for name in ("", *pieces, *names)]


@pytest.mark.parametrize(
    ("xid", "detail"),
    [
        (13, "Graphics Exception: ESR 0x504648=0x102000e"),
        (149, FATAL_LINK),
        (145, MILD_LINK),
        (94, "Contained: SM (0x1). RST: No, D-RST: No"),
        (94, "Contained: SM (0x1). RST: Yes, D-RST: No"),
    ],
)
def test_no_name_forges_changes_or_hides_an_xid_or_reaches_its_evidence(xid, detail):
    def effects(name):
        return [
            (
                e.address,
                e.kind,
                e.xid,
                e.xid_class,
                e.action,
                e.partition_ids,
                e.evidence,
                e.process and e.process.pid,
            )
            for e in events(xid_line(xid, detail, name=name))
        ]

    honest = effects("python3")
    assert honest[0][6] == xid_line(xid, detail)
    for name in hostile_names():
        assert effects(name) == honest, name


@pytest.mark.parametrize(("start", "joint"), [(TIMEOUT, ""), (f"{I915}GPU HANG: ecode 12:1:85dffffb", ",")])
def test_no_name_changes_a_hang_or_its_pid(start, joint):
    for name in hostile_names():
        (event,) = events(f"{start}{joint} in {name} [4242]")
        assert (event.kind, event.evidence, event.process.pid) == ("EngineHang", start, 4242), name
        assert event.process.name.isprintable()


def test_evidence_is_short_and_printable():
    (event,) = events(xid_line(48, "\x1b[31m" + "x" * 900))
    assert len(event.evidence) == MAX_EVIDENCE
    assert event.evidence.isprintable()


@pytest.mark.parametrize(
    "lines",
    [
        (xid_line(79, "GPU has fallen off the bus."), OFF_BUS),
        tuple(PROBE_OFF_BUS.split("\n")),
        (
            f"pcieport {PORT}: AER: Multiple Uncorrectable (Fatal) error message received from {GPU}",
            bus_error("Uncorrectable (Fatal)"),
        ),
    ],
)
def test_the_lines_of_one_error_count_once(lines):
    assert [event.address for event in events(*lines)] == [GPU]
    assert len(events(*lines, *lines)) == 2


def test_a_hangs_second_line_only_adds_its_process_unless_it_comes_much_later():
    lines = f"{XE}GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=2", f"{TIMEOUT} in a [7]"
    assert [event.is_duplicate for event in events(*lines)] == [False, True]
    assert [event.is_duplicate for event in events(*lines, apart=60)] == [False, False]


def test_an_xid_has_the_uuid_and_the_serial_that_the_log_gave_for_its_gpu():
    identity = f"NVRM: GPU at PCI:{GPU[:-2]}: {UUID}", "NVRM: GPU Board Serial Number: 1320000000001"
    both = found(*identity, xid_line(48), xid_line(48, address="10000:01:00.0"))
    assert [(each.event.address, each.uuid, each.serial) for each in both] == [
        (GPU, UUID, "1320000000001"),
        ("10000:01:00.0", None, None),
    ]


@pytest.mark.parametrize(
    ("severity", "section", "kinds"),
    [
        ("fatal", "PCIe error", ["PCIeFatalError"]),
        ("recoverable", "PCIe error", ["PCIeErrors"]),
        ("fatal", "memory error", []),
    ],
)
def test_the_firmwares_report_has_the_severity_of_its_section(severity, section, kinds):
    fields = ["event severity: fatal", f" Error 0, type: {severity}", f"  section_type: {section}"]
    fields += [f"  device_id: {GPU}", "  vendor_id: 0x10de, device_id: 0x2330"]
    report = events(*(f"{{1}}[Hardware Error]: {field}" for field in fields))
    assert [(event.kind, event.address) for event in report] == [(kind, GPU) for kind in kinds]
