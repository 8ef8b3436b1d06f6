"""What the kernel's log does to the GPUs' health: beside NVML, through restarts, and in a flood."""

import asyncio
import time
import tracemalloc
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpuyard.api.health import FaultKind
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import OFF_BUS, Gpu, Unavailability, UnavailableReason
from gpuyard.domain.health import DriverEvent, GpuProcess
from gpuyard.domain.links import RdmaPort, RdmaReading
from gpuyard.domain.partitioning import Partition, Partitioning, PartitionProfile
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.telemetry import Sample
from gpuyard.kubeletplugin.health.kernel_log import cursor, duplicates, failed_starts, watcher
from gpuyard.kubeletplugin.health.kernel_log.duplicates import MATCH_SECONDS, XidMatcher
from gpuyard.kubeletplugin.health.kernel_log.watcher import KernelLogWatcher
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.profile.xids import incident
from tests.kubeletplugin.health.test_monitor import on_a_loop
from tests.support.kernel_log import (
    FATAL_LINK,
    GPU,
    MILD_LINK,
    PORT,
    UUID,
    bus_error,
    kmsg,
    sxid_line,
    xid_line,
)
from tests.support.waiting import until

SECOND, THIRD, INTEL, NIC = "0000:5e:00.0", "0000:86:00.0", "0000:af:00.0", "0000:3c:00.0"
GPUS = [
    Gpu("nvidia", PciDevice(GPU, 0x10DE), uuid="GPU-1", link_group="a"),
    Gpu("nvidia", PciDevice(SECOND, 0x10DE), uuid="GPU-2", link_group="a"),
    Gpu("nvidia", PciDevice(THIRD, 0x10DE), uuid="GPU-3"),
    Gpu("intel", PciDevice(INTEL, 0x8086)),
]
PROFILE = PartitionProfile("1g.10gb", 19, 9984, 1, 7, {}, range(7), 1)
PARTITIONS = [Partition(PROFILE, n, f"MIG-{n}", (n + 1, 0)) for n in range(2)]
WITH_MIG = [replace(GPUS[0], partitioning=Partitioning("MIG", True, partitions=PARTITIONS)), *GPUS[1:]]
UNUSABLE = Unavailability(UnavailableReason.DRIVER_UNUSABLE, "")
INIT_FAILED = "NVRM: GPU {}: RmInitAdapter failed! (0x62:0x40:1860)"
XE = f"xe {INTEL}: [drm] "


class Machine:
    """A host on which agents come and go."""

    def __init__(self, folder):
        self.folder = folder
        self.kmsg = folder / "dev/kmsg"
        self.cursor = folder / "state" / cursor.FILE_NAME
        for path in ("dev", "state", "proc/sys/kernel/random", "sys/bus/pci/devices"):
            (folder / path).mkdir(parents=True)
        self.device = folder / f"sys/devices/pci0000:3a/{PORT}/{GPU}"
        self.device.mkdir(parents=True)
        (folder / "sys/bus/pci/devices" / GPU).symlink_to(self.device)
        self.boot("first")

    def boot(self, boot_id):
        (self.folder / "proc/sys/kernel/random/boot_id").write_text(boot_id)
        self.kmsg.unlink(missing_ok=True)
        self.kmsg.touch()
        self.sequence = 0

    def log(self, *texts, age=0, priority=4):
        with self.kmsg.open("a") as file:
            for text in texts:
                file.write(kmsg(text, self.sequence, time.monotonic() - age, priority))
                self.sequence += 1

    @asynccontextmanager
    async def agent(self, gpus=GPUS, *, is_leader=True, is_killed=False, mode=Mode.DRA):
        agent = Agent(self, gpus, mode)
        tasks = [asyncio.create_task(loop.run()) for loop in agent.watcher.loops]
        if is_leader:
            await agent.lead()
        yield agent
        for task in tasks:
            assert not task.done(), task.exception()
            task.cancel()
        if is_killed:
            await agent.monitor.flush()
            self.cursor.unlink(missing_ok=True)
            self.cursor.write_bytes(agent.first_cursor)
        else:
            await agent.watcher.close()


class Agent:
    def __init__(self, machine, gpus, mode):
        self.machine = machine
        self.store = StateStore("node", AgentConfig())
        self.store.update(mode=mode)
        folders = {"state_dir": machine.folder / "state", "cdi_dir": machine.folder / "cdi"}
        settings = SimpleNamespace(
            config=AgentConfig(), host=Host(machine.folder), scan_interval=0.01, **folders
        )
        self.monitor = HealthMonitor(settings, self.store)
        self.announced = []
        self.monitor.event_listeners.append(self.announced.append)
        self.notices = {}
        self.watcher = KernelLogWatcher(settings, self.store, self.monitor, self.notices.__setitem__)
        self.scan(gpus)

    async def lead(self):
        self.monitor.take_over()
        self.store.update(is_leader=True)
        await until(lambda: self.notices)
        await self.watcher.loops[0].run_and_wait()
        self.first_cursor = self.machine.cursor.exists() and self.machine.cursor.read_bytes()

    def scan(self, gpus):
        ports = RdmaReading(0, [RdmaPort(NIC, "mlx5_0", 1, "ACTIVE")])
        self.monitor.process_scan(gpus, {GPU: Sample(0, {}, rdma=ports)})
        self.store.update(
            gpus={name: [gpu for gpu in gpus if gpu.vendor == name] for name in ("nvidia", "intel")}
        )

    def hear(self, xid, *ids):
        self.monitor.process_driver_event(incident(GPU, xid, *ids))

    async def read(self, *texts):
        """Log the lines, and wait until a line after them has had its effect."""
        before = self.count(106, THIRD)
        self.machine.log(*texts, xid_line(106, address=THIRD))
        await until(lambda: self.count(106, THIRD) > before)

    def count(self, xid, address=GPU):
        return self.monitor.records[address].xids.get(xid, 0)

    def listed(self, field):
        entries = getattr(self.store.state, field)
        return {address: [entry.xid or entry.kind for entry in entries[address]] for address in entries}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "_DELIVERY_SECONDS", 0.005)
    return Machine(tmp_path)


@pytest.mark.parametrize("mode", [Mode.DRA, Mode.NONE])
@on_a_loop
async def test_only_the_kernels_own_line_about_one_of_our_gpus_is_a_fault(machine, mode):
    async with machine.agent(mode=mode) as agent:
        machine.log(xid_line(79, address=SECOND), priority=12)
        await agent.read(
            xid_line(48, name="train"), xid_line(79, address="0000:01:00.0"), xid_line(79, address=INTEL)
        )
        assert agent.listed("faults") == {GPU: [48]}
        assert agent.store.state.faults[GPU][0].evidence == xid_line(48)
        assert (agent.announced[0].process, agent.announced[0].occurred) == (GpuProcess(4242, "train"), None)


@pytest.mark.parametrize("order", ["LN", "NL", "LLLNNN", "NNNLLL", "LNNLLN", "LLLN", "NLNN"])
@on_a_loop
async def test_an_xid_that_the_log_and_nvml_both_report_counts_once(machine, order):
    async with machine.agent() as agent:
        for source in order:
            machine.log(xid_line(48)) if source == "L" else agent.hear(48)
        await agent.read()
        assert agent.count(48) == max(map(order.count, "LN"))
        assert [fault.evidence for fault in agent.store.state.faults[GPU]] == [xid_line(48)]


def test_an_xid_is_not_matched_with_one_from_long_ago():
    matcher = XidMatcher()
    assert not matcher.is_logged_duplicate(GPU, 48, 0)
    assert not matcher.is_reported_duplicate(GPU, 48, (), MATCH_SECONDS + 1)
    assert matcher.is_logged_duplicate(GPU, 48, MATCH_SECONDS + 2)


@on_a_loop
async def test_the_line_makes_a_fault_of_an_xid_whose_number_only_warns(machine):
    async with machine.agent() as agent:
        agent.hear(149)
        assert agent.listed("warnings") == {GPU: [149]}
        await agent.read(xid_line(149, FATAL_LINK))
        assert (agent.listed("faults"), agent.listed("warnings"), agent.count(149)) == ({GPU: [149]}, {}, 1)


@pytest.mark.parametrize("log_first", [True, False])
@on_a_loop
async def test_a_line_that_names_no_instance_faults_only_the_one_that_nvml_names(
    machine, monkeypatch, log_first
):
    monkeypatch.setattr(duplicates, "_SAME_ERROR_SECONDS", 60)
    async with machine.agent(WITH_MIG) as agent:
        if not log_first:
            agent.hear(109, 2, 0)
        machine.log(xid_line(109), xid_line(109))
        if log_first:
            agent.hear(109, 2, 0)
        await until(lambda: agent.count(109) == 2)
        (fault,) = agent.store.state.faults[GPU]
        assert fault.device.endswith("-1g10gb-19-1-1")
        assert fault.evidence == xid_line(109)


@on_a_loop
async def test_an_xid_from_before_the_start_is_a_fault_with_its_own_time(machine):
    machine.log(xid_line(48), age=5)
    machine.log(f"NVRM: GPU at PCI:{SECOND[:-2]}: {UUID}", xid_line(48, address=SECOND), age=4)
    async with machine.agent() as agent:
        await agent.read()
        assert agent.listed("faults") == {GPU: [48]}, "the other line is about a card that has left its slot"
        assert agent.store.state.faults[GPU][0].since < time.time() - 4


@pytest.mark.parametrize("is_killed", [False, True])
@on_a_loop
async def test_a_restart_counts_what_it_missed_and_nothing_twice(machine, is_killed):
    async with machine.agent(is_killed=is_killed) as agent:
        machine.log(xid_line(13), xid_line(48))
        agent.hear(13)
        await agent.read()
        if is_killed:
            agent.watcher._reader.close()
    machine.log(xid_line(13))
    async with machine.agent() as agent:
        await until(lambda: agent.count(13) > 1)
        await agent.read()
        assert (agent.count(13), agent.count(48), agent.listed("faults")) == (2, 1, {GPU: [48]})


@on_a_loop
async def test_an_xid_that_a_release_without_a_cursor_got_from_nvml_is_not_counted_again(machine):
    async with machine.agent() as agent:
        machine.log(xid_line(48))
        agent.hear(48)
        agent.monitor.clear_faults(GPU, [agent.store.state.faults[GPU][0].id])
    machine.cursor.unlink()
    async with machine.agent() as agent:
        await agent.read()
        assert (agent.count(48), agent.listed("faults")) == (1, {})


@on_a_loop
async def test_two_agents_that_overlap_count_each_xid_once(machine):
    async with machine.agent(is_leader=False) as new:
        async with machine.agent() as old:
            machine.log(xid_line(13))
            old.hear(13)
            new.hear(13)
            await old.read(xid_line(48))
        machine.log(xid_line(13), xid_line(31))
        new.hear(13)
        await new.lead()
        await new.read()
        assert (new.count(13), new.count(31), new.count(48)) == (2, 1, 1)
        assert new.listed("faults") == {GPU: [48]}


@pytest.mark.parametrize("restarts", [True, False])
@on_a_loop
async def test_a_new_boots_log_is_read_from_its_start(machine, restarts):
    async with machine.agent() as agent:
        await agent.read(*[xid_line(13)] * 5)
        if not restarts:
            machine.boot("second")
            await agent.read(xid_line(13))
    if restarts:
        machine.boot("second")
        machine.log(xid_line(13))
        async with machine.agent() as agent:
            await agent.read()
    assert agent.count(13) == 6


@on_a_loop
async def test_the_cursor_is_not_saved_ahead_of_the_faults(machine, monkeypatch):
    async def full_disk():
        raise OSError(28, "No space left on device")

    async with machine.agent() as agent:
        monkeypatch.setattr(agent.monitor, "flush", full_disk)
        await agent.read(sxid_line(22003, "Fatal, Link 32"))
    assert machine.cursor.read_bytes() == agent.first_cursor
    async with machine.agent() as agent:
        await agent.read()
        assert agent.listed("faults") == {GPU: ["SXid"], SECOND: ["SXid"]}


@on_a_loop
async def test_lines_that_say_nothing_of_a_gpu_cause_no_write(machine):
    async with machine.agent() as agent:
        machine.log("eth0: link becomes ready", bus_error("Corrected"))
        await until(lambda: agent.announced)
    assert machine.cursor.read_bytes() == agent.first_cursor


@on_a_loop
async def test_a_log_that_cannot_be_read_is_reported_until_it_can(machine):
    machine.kmsg.unlink()
    async with machine.agent() as agent:
        assert "cannot read /dev/kmsg (No such file or directory)" in agent.notices["KernelLogUnreadable"]
        machine.log(xid_line(48))
        agent.hear(48)
        agent.watcher.loops[0].trigger()
        await agent.read()
        assert (agent.notices, agent.count(48)) == ({"KernelLogUnreadable": None}, 1)


@on_a_loop
async def test_a_line_about_a_port_or_an_adapter_concerns_only_the_gpus_by_it(machine):
    hot = "mlx5_core {}: Port module event[error]: module 0, Cable error, High Temperature"
    async with machine.agent() as agent:
        machine.device.rmdir()  # The error has taken the GPU off the bus already.
        await agent.read(
            f"pcieport {PORT}: DPC: containment event, status:0x1f01 source:0x0000",
            "pcieport 0000:00:1c.0: pciehp: Slot(1): Link Down",
            f"pcieport {PORT}: AER: Uncorrectable (Fatal) error message received from {NIC}",
            bus_error("Uncorrectable (Non-Fatal)", "0000:5e:00.1", "snd_hda_intel"),
            hot.format("0000:d8:00.0"),
            hot.format(NIC),
        )
        await until(lambda: GPU in agent.listed("warnings"))
        assert agent.listed("faults") == {GPU: ["PCIeLinkDown"]}
        assert agent.listed("warnings") == {SECOND: ["PCIeErrors"], GPU: ["RDMAPortDegraded"]}


@on_a_loop
async def test_a_link_that_went_down_before_the_start_only_warns_if_the_gpu_responds(machine):
    machine.log(f"pcieport {PORT}: pciehp: Slot(1): Link Down", age=5)
    async with machine.agent() as agent:
        await agent.read()
        assert (agent.listed("faults"), agent.listed("warnings")) == ({}, {GPU: ["PCIeLinkDown"]})


@on_a_loop
async def test_a_fault_that_the_gpu_has_from_another_source_is_not_doubled(machine):
    async with machine.agent([replace(GPUS[0], problem=OFF_BUS), *GPUS[1:]]) as agent:
        agent.monitor.process_driver_event(DriverEvent(INTEL, FaultKind.WEDGED, "its uevent"))
        await agent.read(
            f"pcieport {PORT}: pciehp: Slot(1): Card not present",
            f"{XE}*ERROR* GT0: reset failed (-ETIMEDOUT)",
            f"{XE}*ERROR* CRITICAL: Xe has declared device {INTEL} as wedged.",
        )
        assert agent.listed("faults") == {INTEL: ["Wedged"]}
        assert "reset failed" in agent.store.state.faults[INTEL][0].evidence


@on_a_loop
async def test_the_two_lines_of_a_hang_are_one_error_of_the_process_that_the_second_names(machine):
    async with machine.agent() as agent:
        await agent.read(f"{XE}GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=2")
        machine.log(f"{XE}GT0: Timedout job: seqno=9, lrc_seqno=9, guc_id=2, flags=0x0 in train [7]")
        await until(lambda: agent.announced[-1].process)
        hangs = [event for event in agent.announced if event.address == INTEL and not event.is_duplicate]
        assert [(event.kind, event.count) for event in hangs] == [("EngineHang", 1)]
        assert agent.announced[-1].process == GpuProcess(7, "train")


@on_a_loop
async def test_a_failed_start_is_a_fault_only_while_that_one_gpu_stays_unusable(machine, monkeypatch):
    monkeypatch.setattr(failed_starts, "GRACE_SECONDS", 0.01)
    all_unusable = [replace(gpu, problem=UNUSABLE) for gpu in GPUS]
    async with machine.agent(all_unusable) as agent:
        await agent.read(INIT_FAILED.format(GPU), INIT_FAILED.format(SECOND))
        assert not failed_starts._not_started(agent.store.state), "the driver is at fault"
        agent.scan([all_unusable[0], *GPUS[1:]])
        await until(lambda: agent.listed("faults"))
        assert (agent.listed("faults"), agent.listed("warnings")) == (
            {GPU: ["InitFailed"]},
            {SECOND: ["InitFailed"]},
        )
        agent.scan(GPUS)
        assert agent.listed("faults") == {}


@on_a_loop
async def test_a_flood_is_counted_in_few_events_and_little_memory_and_hides_no_fatal_line(
    machine, monkeypatch
):
    async with machine.agent() as agent:
        delivered = []
        process = agent.monitor.process_log_event
        monkeypatch.setattr(
            agent.monitor, "process_log_event", lambda e: (delivered.append(e.xid), process(e))
        )
        flood = [xid_line(149, MILD_LINK, name=f"p{n}", pid=n + 1) for n in range(5000)]
        machine.log(*flood, xid_line(149, FATAL_LINK), *flood)
        tracemalloc.start()
        try:
            await agent.read()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (agent.count(149), agent.listed("faults")) == (10_001, {GPU: [149]})
        assert len(delivered) < 500
        assert peak < 2**20
