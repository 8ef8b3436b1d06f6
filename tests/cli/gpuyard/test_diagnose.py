"""`gpuyard diagnose` gives the same findings for a log however it was printed, saved or pasted."""

import json

import pytest
from typer.testing import CliRunner

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard.diagnose import command
from gpuyard.cli.gpuyard.diagnose.findings import diagnose_log
from gpuyard.cli.gpuyard.main import app
from tests.support.kernel_log import (
    FATAL_LINK,
    GPU,
    PORT,
    PROBE_OFF_BUS,
    UUID,
    bus_error,
    kmsg,
    real_log,
    sxid_line,
    xid_line,
)
from tests.vendors.test_kernel_log import hostile_names

OTHER = "0000:5e:00.0"
TEXTS = [
    f"NVRM: GPU at PCI:{OTHER[:-2]}: {UUID}",
    "NVRM: GPU Board Serial Number: 1320000000001",
    xid_line(31, address=OTHER, name="python3"),
    "eth0: link becomes ready",
    xid_line(31, address=OTHER, name="python3", pid=7),
    sxid_line(12028, "Non-fatal, Link 32 egress"),
    PROBE_OFF_BUS,
]
PREFIXES = {
    "dmesg": "[   12.500000] ",
    "dmesg with callers": "[   12.500000] [   T123] ",
    "dmesg -d": "[   12.500000 <    0.000010>] ",
    "dmesg -T": "[Sun Feb  2 16:24:18 2025] ",
    "dmesg -T in German": "[So Mär  2 16:24:18 2025] ",
    "dmesg -H": "[  +0.000012] ",
    "dmesg -H, a new minute": "[Feb 2 16:24] ",
    "dmesg -x": "kern  :warn  : [   12.500000] ",
    "dmesg -r": "<4>[   12.500000] ",
    "dmesg in ISO": "2025-02-02T16:24:18,500000+01:00 ",
    "dmesg in colour": "\x1b[32m[   12.500000] \x1b[0m",
    "dmesg -t": "",
    "journalctl": "Feb 02 16:24:18 node-1.example kernel: ",
    "journalctl --no-hostname": "Feb 02 16:24:18 kernel: ",
    "short-precise": "Feb 02 16:24:18.500000 node kernel: ",
    "short-iso": "2025-02-02T16:24:18+0100 node kernel: ",
    "short-full": "Sun 2025-02-02 16:24:18 UTC node kernel: ",
    "short-monotonic": "[   12.500000] node kernel: ",
    "short-unix": "1738513458.500000 node kernel: ",
    "syslog": "Feb  2 16:24:18 node kernel: [   12.500000] ",
}


def printed(prefix, texts=TEXTS):
    """A record's further lines are indented, as dmesg and journalctl do it."""
    return "".join(prefix + text.replace("\n", "\n" + " " * len(prefix)) + "\n" for text in texts)


def printed_line_by_line(prefix, texts=TEXTS):
    return "".join(f"{prefix}{line}\n" for text in texts for line in text.split("\n"))


def as_kmsg(texts=TEXTS):
    return "".join(kmsg(text, n, n) + " SUBSYSTEM=pci\n" for n, text in enumerate(texts))


def findings(log, *fields):
    found = [
        each.to_json() for each in diagnose_log(log if isinstance(log, bytes) else log.encode()).findings
    ]
    if fields:
        return [tuple(each.get(field) for field in fields) for each in found]
    return [{key: value for key, value in each.items() if key not in ("first", "last")} for each in found]


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, ["diagnose", *map(str, arguments)], input=stdin, catch_exceptions=False)


def test_each_error_of_each_device_is_one_finding_and_the_gravest_comes_first():
    assert findings(as_kmsg(), "severity", "kind", "xid", "address", "count", "first", "last", "action") == [
        ("Fault", "Xid", 79, GPU, 1, "6.000000", "6.000000", "Reboot"),
        ("Warning", "SXid", None, "0000:c1:00.0", 1, "5.000000", "5.000000", "None"),
        ("Application", "Xid", 31, OTHER, 2, "2.000000", "4.000000", "RestartApplication"),
    ]
    assert findings(as_kmsg(), "uuid", "serial", "processes")[2] == (
        UUID,
        "1320000000001",
        [{"pid": 4242, "name": "python3"}, {"pid": 7, "name": "python3"}],
    )


@pytest.mark.parametrize("prefix", PREFIXES.values(), ids=PREFIXES)
def test_every_format_gives_the_findings_of_kmsg(prefix):
    assert findings(printed(prefix)) == findings(printed_line_by_line(prefix)) == findings(as_kmsg())


@pytest.mark.parametrize("log", [as_kmsg(), printed(PREFIXES["dmesg"]), printed(PREFIXES["journalctl"])])
def test_a_log_reads_the_same_however_it_was_saved_or_pasted(log):
    lines = log.splitlines()
    for saved in (
        log.encode("utf-8-sig"),
        log.replace("\n", "\r\n").encode("utf-16"),
        log.encode("utf-16-be"),
        log.replace("\n", "\r"),
        log.replace(" ", "\xa0"),
        log.replace("\n", "  \n\n").rstrip(),
        "\n    ".join(lines),
        "\n".join(f"> {line}" for line in lines),
        f"It crashed again:\n```\n$ dmesg\n{log}```\nAny idea?",
    ):
        assert findings(saved) == findings(as_kmsg()), saved


@pytest.mark.parametrize(
    "line",
    [
        kmsg(xid_line(48), priority=12),
        f"<12>[   13.000000] {xid_line(48)}",
        f"user  :warn  : [   13.000000] {xid_line(48)}",
        f"Feb 02 16:24:19 node train[7]: {xid_line(48)}",
        f"Feb 02 16:24:19 node kernel[7]: {xid_line(48)}",
        f"Feb 02 16:24:19 train: kernel: {xid_line(48)}",
        f"Feb 02 16:24:19 node train[7]: x\n{' ' * 31}{xid_line(48)}",
    ],
)
def test_what_a_program_logged_is_left_out_and_counted(line):
    diagnosis = diagnose_log(f"[   12.000000] eth0: up\n{line}".encode())
    assert (diagnosis.findings, diagnosis.kernel_records, diagnosis.skipped_records) == ([], 1, 1)


@pytest.mark.parametrize("form", [printed, printed_line_by_line])
@pytest.mark.parametrize("prefix", [PREFIXES["dmesg"], PREFIXES["journalctl"], ""])
def test_no_name_hides_a_fatal_error_or_the_line_after_it(form, prefix):
    for name in hostile_names():
        log = form(prefix, [xid_line(149, FATAL_LINK, name=name), xid_line(48, address=OTHER)])
        assert findings(log, "severity", "evidence") == [
            ("Fault", xid_line(149, FATAL_LINK)),
            ("Fault", xid_line(48, address=OTHER)),
        ], name


def test_a_pcie_error_goes_to_the_gpus_under_its_port_where_the_log_tells():
    boot = [
        f"pci {GPU}: [10de:2330] type 00 class 0x030200",
        f"pci {PORT}: PCI bridge to [bus 3b-3d]",
        "pci 0000:00:1c.0: PCI bridge to [bus 02]",
    ]
    errors = [
        f"pcieport {PORT}: DPC: containment event, status:0x1f01 source:0x0000",
        "pcieport 0000:00:1c.0: pciehp: Slot(1): Link Down",
        bus_error("Uncorrectable (Fatal)", "0000:3c:00.0", "nvme"),
    ]
    assert findings(printed("", boot + errors), "address", "subject") == [(GPU, "GPU")]
    assert findings(printed("", errors), "address", "subject") == [
        ("0000:00:1c.0", "PCIDevice"),
        (PORT, "PCIDevice"),
    ]


def test_a_request_for_a_recovery_is_a_fault_unless_an_xid_calls_for_as_much():
    request = xid_line(154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)")

    def faults(xid):
        found = findings(as_kmsg([xid_line(xid), request]), "severity", "kind", "action")
        return [(kind, action) for severity, kind, action in found if severity == "Fault"]

    assert faults(79) == [("Xid", "Reboot")]
    assert faults(119) == [("Xid", "Reset"), ("ResetRequired", "Reboot")]
    assert faults(63) == [("ResetRequired", "Reboot")]


def test_the_table_shows_a_processs_name_as_plain_text():
    result = run("-", stdin=as_kmsg([xid_line(48, name="[red]\x1b[2J")]))
    assert result.stdout.splitlines()[1].split() == [
        "1",
        "Fault",
        "Xid",
        "48",
        GPU,
        "1",
        *["0.000000"] * 2,
        "Reset",
    ]
    assert "Processes: [red]?[2J [4242]" in result.stdout
    assert result.stdout.endswith("Kernel records: 1; faults: 1; warnings: 0\n")


def test_the_installed_command_prints_json_and_says_what_it_left_out(gpuyard, tmp_path):
    (tmp_path / "log").write_text(as_kmsg() + kmsg(xid_line(48), priority=12))
    done = gpuyard("diagnose", tmp_path / "log", "-o", "json")
    assert done.returncode == 0
    assert [finding["kind"] for finding in json.loads(done.stdout)["findings"]] == ["Xid", "SXid", "Xid"]
    assert done.stderr.endswith("were left out: 1\n")


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"", "has no line of a kernel log"),
        (b"\x1f\x8b\x08\x00\xff\xfe", "has no line of a kernel log"),
        (b"Feb 02 16:24:19 node sshd[7]: hello", "has no line of a kernel log"),
        (b"x" * (2**20 + 1), "is larger than 1 MiB"),
        (None, "cannot read .*log: No such file"),
    ],
    ids=["empty", "compressed", "no kernel", "large", "absent"],
)
def test_a_file_that_cannot_be_diagnosed_is_refused_with_the_cause(tmp_path, monkeypatch, content, error):
    monkeypatch.setattr(command, "MAX_BYTES", 2**20)
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    with pytest.raises(GpuyardError, match=error):
        run(tmp_path / "log")


def test_a_real_healthy_log_has_no_finding():
    assert run(real_log("kmsg.1.log")).stdout == "Kernel records: 47; none shows a problem with a GPU\n"


def test_a_real_gsp_timeout_is_one_fault():
    (finding,) = json.loads(run(real_log("dmesg-with-xid-119.log"), "-o", "json").stdout)["findings"]
    assert [finding[key] for key in ("severity", "xid", "address", "count", "action")] == [
        "Fault",
        119,
        "0000:9b:00.0",
        5,
        "Reset",
    ]
    assert finding["uuid"].startswith("GPU-509665ad")
    assert finding["serial"].endswith("4249")
    assert (finding["first"][11:19], finding["last"][11:19]) == ("16:24:18", "16:30:13")
    assert len(finding["processes"]) == 3
