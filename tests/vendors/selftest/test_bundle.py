"""`gpuyard selftest --save`, and `gpuyard simulate create --bundle`."""

import codecs
import json
import re
import subprocess
from pathlib import Path

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import partitions, replay_bundle
from gpuyard.vendors.selftest.bundle import MAX_BYTES, read_bundle
from tests.cli.gpuyard.selftest_support import (
    as_in_a_container,
    edit_report,
    having,
    install_xpu_smi,
    selftest,
)
from tests.support.intel_sysfs import write

STORED = Path(__file__).parents[2] / "stored/v1/selftest/bundle.json"


def test_a_bundle_replays_a_faulty_host_without_naming_its_workloads(simulate, gpuyard, discover, tmp_path):
    host = simulate("gb200:2,a100,geforce,b60,flex170")
    bundle = tmp_path / "bundle.json"
    copy = tmp_path / "copy"
    partitions.write_mig(host.root, SLOTS[2], [(9, 0, [1, 2]), (20, 4, [1]), (19, 5, [])])
    with host.change() as machine:
        machine.cards[0].open_in = ["tenant-trainer"]
        machine.cards[4].device_serial = 0x1122334455667788
        partitions.set_functions(machine, machine.cards[5], 2)
    host.fault(SLOTS[1], "xid=79")
    host.fault(SLOTS[0], "miscompute")
    write(host.root / "sys/bus/pci/devices" / SLOTS[4], {"drm/card2/clients/1/name": "tenant-renderer"})
    tenants = (
        "<processes><process_info><process_name>/tenant/train</process_name></process_info></processes>"
        "<vgpus><vm_name>tenant-vm</vm_name></vgpus>"
    )
    edit_report(host, ("35 C", "60 C"), ("<processes />", tenants))
    install_xpu_smi(
        host,
        {
            "discovery -j": {"device_list": [{"device_id": 0, "pci_bdf_address": SLOTS[4]}]},
            "discovery -d 0 -j": {"pci_device_id": "0xe20b"},
            "stats -d 0 -j": {"process_list": [{"process_name": "tenant-renderer"}]},
        },
    )
    failed = having(selftest(gpuyard, host.root, "--save", bundle), "failed")
    assert {(check, gpu) for check, gpu, _ in failed} == {
        *(("sensors", SLOTS[0]), ("driver", SLOTS[1]), ("discovery", SLOTS[4]), ("cuda", None))
    }
    assert not re.search(f"tenant|{tmp_path}", bundle.read_text())
    assert gpuyard("simulate", "create", copy, "--bundle", bundle).returncode == 0
    assert discover("--host-root", copy) == discover("--host-root", host.root)
    assert having(selftest(gpuyard, copy), "failed") == failed


def test_a_bundle_replays_the_activity_of_gpus_and_instances(simulate, gpuyard, scanner, tmp_path):
    host = simulate("h100:2")
    partitions.write_mig(host.root, SLOTS[1], [(9, 4, [3])])
    host.set_load(SLOTS[0], 30)
    host.set_load(SLOTS[1], 70, memory_mib=5, start=4)
    assert selftest(gpuyard, host.root, "--save", tmp_path / "bundle.json")["passed"]
    replayed = scanner("nvidia", replay_bundle.create(tmp_path / "copy", tmp_path / "bundle.json"))

    def figures():
        whole = replayed.measure()[0]
        instance = replayed.backend.samples()[SLOTS[1]].partitions[1]
        return whole.get("sm_active"), instance.get("engine_active"), instance["memory_used"]

    until("the activity", lambda: figures() == (0.3, 0.7, 5 * 2**20))


@pytest.mark.parametrize("trouble", ["container", "no driver", "mismatch", "lost and unbound"])
def test_a_host_on_which_nvml_fails_replays_too(simulate, gpuyard, scanner, tmp_path, trouble):
    host = simulate("l4:2", driver_root=None if trouble == "no driver" else "/")
    if trouble == "container":
        as_in_a_container(host, given=1)
    with host.change() as machine:
        if trouble == "mismatch":
            machine.nvml["nvmlInitWithFlags"] = 18
        if trouble == "lost and unbound":
            machine.cards[0].faults = ["lost"]
            machine.cards[1].driver = "nouveau"
    report = selftest(gpuyard, host.root, "--save", tmp_path / "bundle.json")
    assert report["passed"] == (trouble == "container")
    copy = replay_bundle.create(tmp_path / "copy", tmp_path / "bundle.json")
    problems, replayed = ([gpu.problem for gpu in scanner("nvidia", one).scan()] for one in (host, copy))
    assert any(problems)
    assert replayed == problems
    assert {node.name for node in copy.root.glob("dev/nvidia*")} == {
        n.name for n in host.root.glob("dev/nvidia*")
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bundle_of_version_1_opens_whole(tmp_path, encoding):
    path = tmp_path / "bundle.json"
    path.write_text(STORED.read_text(), encoding, newline="\r\n")
    stored = json.loads(STORED.read_text())
    read = read_bundle(path).model_dump(mode="json")

    def is_within(part, whole):
        if isinstance(part, dict):
            return all(key in whole and is_within(value, whole[key]) for key, value in part.items())
        return (
            len(part) == len(whole) and all(map(is_within, part, whole))
            if isinstance(part, list)
            else part == whole
        )

    assert is_within(stored, read | {"kind": stored["kind"], "version": 1})


def test_a_bundle_of_version_1_replays(tmp_path, discover):
    gpus = discover("--host-root", replay_bundle.create(tmp_path / "host", STORED).root)["gpus"]
    assert [(gpu["productName"], gpu["memoryMiB"], len(gpu["partitions"])) for gpu in gpus] == [
        ("NVIDIA A100-SXM4-40GB", 40960, 1),
        ("Intel Arc Pro B60", 24480, 0),
    ]


def edited(tmp_path, changes):
    document = json.loads(STORED.read_text())
    for path, value in changes.items():
        *parents, last = (int(part) if part.isdecimal() else part for part in path.split("."))
        parent = document
        for part in parents:
            parent = parent[part]
        parent[last] = value
    file = tmp_path / "bundle.json"
    file.write_text(json.dumps(document))
    return file


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("version", 2, "it has version 2, and this release reads version 1"),
        ("kind", "other", "make one with `gpuyard selftest --save FILE`"),
        ("cards.0.address", "../../outside", "cards.0.address is not valid"),
        ("cards.0.address", f"{SLOTS[0]}\n", "cards.0.address is not valid"),
        ("cards.0.address", SLOTS[1], "the same PCI address"),
        ("cards.0.root", "../../../outside", "cards.0.root is not valid"),
        ("cards.0.driver", "../../../../../outside", "cards.0.driver is not valid"),
        ("cards.1.parent", "/outside", "cards.1.parent is not valid"),
        ("cards.1.sysfs", {"hwmon/hwmon1/../../../../../../../outside": "1"}, "cards.1.sysfs.hwmon"),
        ("cards.1.sysfs", {"drm/card1/dev": "1:1"}, "cards.1.sysfs.drm"),
        ("cards.1.sysfs", {"drm/card{card.__class__}/gt_act_freq_mhz": "1"}, "cards.1.sysfs.drm"),
        ("cards.1.drm_nodes", ["/dev/mem"], "cards.1.drm_nodes.0 is not valid"),
        ("intel.smi", {"../../../outside": {}}, "intel.smi"),
        ("intel.module_versions", {"../../../outside": "1"}, "intel.module_versions"),
        ("cards.0.device_id", 2**20, "cards.0.device_id is not valid"),
        ("cards.0.nvml.memory_mib", 10**400, "does not fit in 64 bits"),
        ("cards.0.values.power", float("nan"), "does not fit in 64 bits"),
        ("cards.0.nvml.name", "\ud800", "a lone surrogate"),
        ("cards", [{"address": SLOTS[0], "vendor_id": 1}] * 129, "at most 128"),
        ("gpuyard", json.loads("[" * 40 + "]" * 40), "nests more than 32 deep"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_bundle_is_refused_before_anything_is_written(tmp_path, path, value, message):
    with pytest.raises(GpuyardError, match=re.escape(message)):
        replay_bundle.create(tmp_path / "host", edited(tmp_path, {path: value}))
    assert [path.name for path in tmp_path.iterdir()] == ["bundle.json"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" " * (MAX_BYTES + 1), "larger than 16 MiB"), (codecs.BOM_UTF8 + b"<xml/>", "not a usable bundle")],
    ids=["large", "not JSON"],
)
def test_a_file_that_is_no_bundle_is_refused(tmp_path, content, message):
    path = tmp_path / "bundle.json"
    path.write_bytes(content)
    with pytest.raises(GpuyardError, match=message):
        read_bundle(path)


def test_a_bundles_text_stays_text(tmp_path):
    text = f"'\"; touch {tmp_path}/ran; $(touch {tmp_path}/ran) `touch {tmp_path}/ran`\nhang=1 ../../../ran"
    fields = (
        "nvidia.smi",
        "nvidia.driver.version",
        "cards.0.nvml.name",
        "cards.0.nvml.uuid",
        "machine.kernel",
    )
    bundle = edited(tmp_path, dict.fromkeys(fields, text) | {"cards.0.nvml.firmware": {"hang": "1"}})
    host = replay_bundle.create(tmp_path / "host", bundle)
    smi = host.root / "usr/bin/nvidia-smi"
    assert "$(touch" in subprocess.check_output([smi, "-L"], text=True)
    assert "$(touch" in subprocess.check_output([smi, "-q", "-x"], text=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle.json", "host"]
    assert "hang" not in host.machine.cards[0].nvml


def test_a_uuid_leads_to_no_file_outside_the_host(tmp_path):
    bundle = edited(tmp_path, {"cards.0.nvml.uuid": "../../../../bundle"})
    replay_bundle.create(tmp_path / "host", bundle).reboot()  # It deletes the files of each GPU's settings.
    assert bundle.exists()


def test_a_kernel_version_that_was_unknown_is_not_made_up(tmp_path, scanner):
    host = replay_bundle.create(tmp_path / "host", edited(tmp_path, {"machine.kernel": None}))
    assert [gpu.driver_version for gpu in scanner("intel", host).scan()] == [None]
