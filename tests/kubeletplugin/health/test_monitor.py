"""What the health monitor remembers of a GPU, through a node's renaming, a disk image and a full disk."""

import asyncio
import json
from dataclasses import replace
from functools import wraps
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import OFF_BUS, Gpu, Unavailability, UnavailableReason
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.telemetry import Sample
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.kubeletplugin.storage.machine_identity import machine_ids
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.profile.xids import incident

GPU = Gpu("nvidia", PciDevice(SLOTS[0], 0x10DE), uuid="GPU-1")
DRIVERLESS = Gpu("nvidia", GPU.pci, problem=Unavailability(UnavailableReason.NO_DRIVER, ""))
WANTS_RESET = {"recovery_wanted": 1, "reset_wanted": 1}
SAMPLE_UUID = "03000200-0400-0500-0006-000700080009"


def on_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def machine(folder, boot="first", product=""):
    root = folder / f"{boot}-{product}"
    for path, value in (("proc/sys/kernel/random/boot_id", boot), ("sys/class/dmi/id/product_uuid", product)):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(value)
    return Host(root)


class Run:
    """One run of an agent's health monitor."""

    def __init__(self, folder, name="node", **ids):
        self.node = StateStore(name, AgentConfig(["nvidia"]))
        self.events = []
        paths = {"state_dir": folder / "state", "cdi_dir": folder / "cdi", "host": machine(folder, **ids)}
        self.monitor = HealthMonitor(SimpleNamespace(config=AgentConfig(), **paths), self.node)
        self.monitor.warn = lambda reason, _: self.events.append(reason)
        self.monitor.take_over()
        self.node.update(is_leader=True)

    def check(self, gpu=GPU, **values):
        self.monitor.process_scan([gpu], {SLOTS[0]: Sample(float("inf"), values)})
        return [fault.xid or fault.kind for fault in self.node.state.faults.get(SLOTS[0], ())]

    async def report_xids(self, *xids, gpu=GPU):
        self.check(gpu)
        for xid in xids:
            self.monitor.process_driver_event(incident(SLOTS[0], xid))
        await self.monitor.close()


def edit(folder, change):
    path = folder / "state/health.json"
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("earlier_release", [False, True])
@on_a_loop
async def test_a_fault_stays_when_its_node_is_renamed_even_on_a_gpu_with_no_identity(
    tmp_path, earlier_release
):
    nameless = replace(GPU, uuid=None)
    await Run(tmp_path).report_xids(79, gpu=nameless)
    if earlier_release:
        edit(tmp_path, lambda document: document.pop("machineIDs"))
    assert Run(tmp_path, "renamed").check(nameless, recovery_wanted=0) == [79]


@on_a_loop
async def test_a_fault_stays_through_a_rename_with_a_reboot_that_did_not_heal_it(tmp_path):
    await Run(tmp_path, product="board-1").report_xids(79)
    assert Run(tmp_path, "renamed", boot="second", product="board-1").check(DRIVERLESS) == [79]


@pytest.mark.parametrize("product", ["", SAMPLE_UUID, "00000000-0000-0000-0000-000000000000"])
@on_a_loop
async def test_where_the_machine_cannot_be_identified_a_fault_waits_for_its_own_gpu(tmp_path, product):
    await Run(tmp_path, product=product).report_xids(79)
    waiting = Run(tmp_path, "renamed", boot="second", product=product)
    assert waiting.check(DRIVERLESS) == []
    await waiting.monitor.close()
    assert Run(tmp_path, "renamed", boot="second", product=product).check(**WANTS_RESET) == [79]

    clone = Run(tmp_path, "renamed", boot="third", product=product)
    assert clone.check(replace(GPU, uuid="GPU-2"), recovery_wanted=0) == []
    await clone.monitor.close()
    assert "GPU-1" not in (tmp_path / "state/health.json").read_text()


@pytest.mark.parametrize(
    ("board", "remembered"), [("board-1", [GPU]), ("board-2", [])], ids=["renamed", "clone"]
)
def test_a_gpu_that_left_the_bus_is_remembered_only_by_its_own_machine(tmp_path, board, remembered):
    path = tmp_path / "cards.json"
    identity_cache.save(path, "node", [GPU], machine_ids(machine(tmp_path, product="board-1")))
    assert identity_cache.load(path, "other", machine_ids(machine(tmp_path, "second", board))) == remembered


@on_a_loop
async def test_a_fault_outlives_the_agent_while_its_file_cannot_be_written(tmp_path):
    (tmp_path / "state").mkdir()
    spare = tmp_path / "state/health.json.spare"
    spare.symlink_to("/dev/full")
    await Run(tmp_path).report_xids(79)
    assert not (tmp_path / "state/health.json").exists()
    await Run(tmp_path).report_xids(119)

    spare.unlink()
    await Run(tmp_path).monitor.close()
    assert list((tmp_path / "cdi").iterdir()) == []
    assert Run(tmp_path).check() == [79, 119]


@on_a_loop
async def test_an_unknown_xid_gets_one_event(tmp_path):
    run = Run(tmp_path)
    await run.report_xids(777, 777, 32, 63, 79)
    assert run.check() == [79]
    assert run.events == ["GPUUnknownXid"]


@on_a_loop
async def test_a_stored_fault_for_a_harmless_xid_is_dismissed_once_the_driver_responds(tmp_path):
    await Run(tmp_path).report_xids(79)
    edit(tmp_path, lambda document: document["slots"][SLOTS[0]]["faults"][0].update(xid=32))
    second = Run(tmp_path)
    assert second.check(DRIVERLESS) == [32]
    assert second.check(recovery_wanted=0) == []
    assert second.events == ["GPUFaultDismissed"]


@on_a_loop
async def test_another_vendors_gpu_inherits_nothing_even_if_it_has_no_identity(tmp_path):
    await Run(tmp_path).report_xids(79)
    run = Run(tmp_path, boot="second")
    assert run.check(Gpu("intel", PciDevice(SLOTS[0], 0x8086), problem=DRIVERLESS.problem)) == []
    run.check(replace(GPU, problem=OFF_BUS))
    assert run.monitor.records[SLOTS[0]].gpu_id is None
    assert run.monitor.records[SLOTS[0]].xids == {}
