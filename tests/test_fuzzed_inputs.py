"""Each parser either reads its input or refuses it with a clear error. It never crashes."""

import json
import random
from collections import Counter

import pytest
import typer

from e2e.sandbox.names import SLOTS
from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard.diagnose.findings import diagnose_log
from gpuyard.cli.kubectl.shared import times
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.documents import load_yaml
from gpuyard.inventory.gpuid import settings
from gpuyard.kubeletplugin.checkpoint import file
from gpuyard.kubeletplugin.containerruntime import config_edit
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.kubeletplugin.health.kernel_log import cursor
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.vendors.node_labels import node_labels
from gpuyard.vendors.nvidia.hardware.capture.parser import parse_capture
from gpuyard.vendors.nvidia.profile import device_plugin_config, mig_parted
from gpuyard.vendors.nvidia.profile.claim_config import read_config
from gpuyard.vendors.registry import vendor_profiles
from tests.fuzzing import WORDS, as_bytes, damaged_documents, damaged_texts
from tests.kubeletplugin.health.test_store import health_file
from tests.samples import SAMPLES
from tests.support.claim_configs import mps, nvidia_config, time_slicing
from tests.support.kernel_log import (
    FATAL_LINK,
    GPU,
    PORT,
    PROBE_OFF_BUS,
    UUID,
    bus_error,
    kmsg,
    sxid_line,
    xid_line,
)
from tests.vendors.nvidia.hardware.capture.test_parser import SAMPLE
from tests.vendors.nvidia.profile.test_device_plugin_config import FULL as PLUGIN_CONFIG

MIG_CONFIG = """
version: v1
mig-configs:
  custom:
    - &first {devices: all, mig-enabled: false}
    - devices: [0, 1]
      device-filter: ["0x233010DE", 0x20B010DE]
      mig-enabled: true
      mig-devices: {"1g.10gb": 2, 3g.40gb: 1}
  other: [*first]
"""
DEEP = "[" * 100_000
ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(25)
)


def try_all(read, inputs, refusal=GpuyardError):
    """Both outcomes must occur, or the inputs miss the parser."""
    outcomes = Counter()
    for given in inputs:
        try:
            read(given)
            outcomes["read"] += 1
        except refusal:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"for {given!r:.2000}")
            raise
    assert outcomes.keys() == {"read", "refused"}


def publish(gpus):
    """All that is made of a GPU must be JSON."""
    statuses = [physicalgpu_status.to_status(gpu, "") for gpu in gpus]
    names = [vendor_profiles()[gpu.vendor].device_name(gpu) for gpu in gpus]
    json.dumps([statuses, names, node_labels(gpus, None)], allow_nan=False)


def test_a_damaged_capture_is_read_or_refused():
    try_all(lambda text: publish(parse_capture(as_bytes(text)).gpus()), damaged_texts(SAMPLE, 1500))


@pytest.mark.parametrize(("vendor", "gpus"), [("intel", "b60,flex170"), ("nvidia", "h100")])
def test_a_scan_survives_damaged_sysfs_values(simulate, scanner, vendor, gpus):
    host, chance = simulate(gpus), random.Random(0)
    files = {path: path.read_bytes() for path in sorted(host.root.glob("sys/**/*")) if path.is_file()}
    outcomes = Counter()
    for _ in range(60 if vendor == "intel" else 4):
        for path in (spoilt := chance.sample(list(files), 4 if vendor == "intel" else 8)):
            path.write_bytes(as_bytes(chance.choice(WORDS)))
        hardware = scanner(vendor, host)
        found = hardware.scan()
        publish(found)
        json.dumps([sample.values for sample in hardware.backend.samples().values()], allow_nan=False)
        outcomes.update(gpu.address for gpu in found)
        for path in spoilt:
            path.write_bytes(files[path])
    assert SLOTS[0] in outcomes


@pytest.mark.parametrize(
    "text",
    [
        f"NVRM: GPU at PCI:{GPU[:-2]}: {UUID}\n{xid_line(149, FATAL_LINK, name='a', instance=' GPU-I:01')}",
        xid_line(154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"),
        PROBE_OFF_BUS,
        sxid_line(22003, "Fatal, Link 32"),
        f"xe {GPU}: [drm] GT0: Timedout job: seqno=9, lrc_seqno=9, guc_id=2, flags=0x0 in a [7]",
        f"pci {PORT}: PCI bridge to [bus 3b-3d]\n{bus_error('Uncorrectable (Fatal)')}",
    ],
    ids=["Xid", "recovery", "off the bus", "SXid", "hang", "PCIe"],
)
def test_a_damaged_kernel_log_gives_printable_findings_or_none(text):
    def read(log):
        findings = [finding.to_json() for finding in diagnose_log(as_bytes(log)).findings]
        json.dumps(findings, allow_nan=False, ensure_ascii=False).encode()
        assert all(finding["evidence"].isprintable() for finding in findings)
        if not findings:
            raise GpuyardError("no finding")

    for form in (kmsg, "<4>[   1.000000] {}\n".format, "Feb 02 16:24:18 node kernel: {}\n".format):
        try_all(read, damaged_texts("".join(map(form, text.split("\n"))), 250))


def test_a_damaged_kernel_log_cursor_is_read_or_set_aside(tmp_path):
    path = tmp_path / cursor.FILE_NAME
    position = cursor.Cursor("boot", 7, {(GPU, 13): 2})
    cursor.save(path, position)
    sample = json.loads(path.read_text())
    assert cursor.load(path) == position

    def read(document):
        path.write_text(json.dumps(document))
        assert cursor.load(path).next_sequence >= 0
        if not path.exists():
            raise versioned_json.UnreadableFileError("it was set aside")

    try_all(read, damaged_documents(sample))


def test_a_damaged_opaque_config_is_read_or_refused():
    limits = {"defaultPinnedDeviceMemoryLimit": "1Gi", "defaultPerDevicePinnedMemoryLimit": {"0": "2G"}}
    iommu = {"backendPolicy": "PreferIommuFD", "enableAPIDevice": True}

    def read(parameters):
        if found := read_config(parameters).mps:  # They go into the daemon's commands.
            numbers = found.thread_percentage, found.memory_mib, *found.device_memory_mib.values()
            assert {type(number) for number in numbers} <= {int, type(None)}

    for sample in (
        mps(defaultActiveThreadPercentage=50, multiUser=True, **limits),
        time_slicing("Long"),
        nvidia_config("VfioDeviceConfig", iommu=iommu),
    ):
        try_all(read, damaged_documents(sample))


def test_a_damaged_device_plugin_config_is_read_or_refused():
    def read(text):
        device_plugin_config.parse("a", text)

    try_all(read, damaged_texts(PLUGIN_CONFIG, 500))
    try_all(read, map(json.dumps, damaged_documents(load_yaml(PLUGIN_CONFIG, ""))))


def test_a_damaged_mig_parted_file_is_read_or_refused(simulate, scanner):
    gpus = scanner("nvidia", simulate("h100")).scan()

    def read(text):
        if error := mig_parted.desired_layouts("custom", text, gpus)[SLOTS[0]].error:
            raise GpuyardError(error)

    try_all(read, damaged_texts(MIG_CONFIG, 1500))
    try_all(read, map(json.dumps, damaged_documents(load_yaml(MIG_CONFIG, ""))))


@pytest.mark.parametrize(
    ("name", "load", "save"),
    [
        ("checkpoint.json", file.load, file.save),
        (
            "cards.json",
            lambda path: identity_cache.load(path, "node-0"),
            lambda path, gpus: identity_cache.save(path, "node-0", gpus),
        ),
        (
            "health.json",
            lambda path: health_file(path, "node-0").read(),
            lambda path, contents: health_file(path, "node-0").write(contents),
        ),
    ],
)
def test_a_damaged_state_file_is_read_or_set_aside(tmp_path, monkeypatch, name, load, save):
    """What is read can be written and read again. What is not is never overwritten."""
    monkeypatch.setattr(versioned_json, "replace_durably", lambda _, data: path.write_bytes(data))
    path, sample = tmp_path / name, (SAMPLES / "agent" / name).read_text()

    def read(text):
        path.write_bytes(as_bytes(text))
        found = load(path)
        if not path.exists():
            raise versioned_json.UnreadableFileError("it was set aside")
        save(path, found)
        assert repr(load(path)) == repr(found)

    try_all(
        read, [*damaged_texts(sample, 300), *map(json.dumps, damaged_documents(json.loads(sample))), DEEP]
    )


def test_a_damaged_time_is_read_or_refused():
    def environment(text):
        assert 0 < settings.read({"CLUSTER_NAME": "east", "TIMEOUT": text}).timeout <= 600

    try_all(environment, ["1m", *damaged_texts("+1m30.5s", 200)])
    for read, sample in (
        (lambda text: times.parse_duration(text, ""), "1h30m"),
        (lambda text: times.parse_time(text, ""), "2026-11-01T03:00:00+01:00"),
        (times.parse_month, "9999-11"),
    ):
        try_all(read, [sample, *damaged_texts(sample, 300)], typer.BadParameter)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (DEEP, "nests more than 32|not valid YAML"),  # libyaml has a limit too.
        (ALIASES, "more than 100,000 values"),
        ("&a [*a]", "more than 100,000 values"),
        ("a: &a " + "[" * 20 + "]" * 20 + "\nb: " + "[" * 20 + "*a" + "]" * 20, "nests more than 32"),
        ("- x\n" * 200_000, "more than 100,000 values"),
    ],
    ids=["deep", "aliases", "inside itself", "deep by an alias", "long"],
)
def test_yaml_beyond_its_limits_is_refused(text, complaint):
    with pytest.raises(GpuyardError, match=complaint):
        load_yaml(text, "it")


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", DEEP), ("a.toml", f"a = {DEEP}"), ("a.toml", "a." * 400_000 + "a = 1")],
    ids=["json", "arrays", "keys"],
)
def test_a_runtimes_settings_that_nest_too_deep_are_refused(name, text):
    with pytest.raises(GpuyardError, match="32 levels"):
        config_edit.parse(text.encode(), name)
