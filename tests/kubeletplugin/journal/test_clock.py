"""A step of a clock changes no pod's hours, from the agent's recorder to the controller's sums."""

import asyncio
import json
import time
from contextlib import asynccontextmanager, closing

import pytest

from e2e.sandbox.names import NVIDIA_GPU, SLOTS
from gpuyard.api.errors import GpuyardError
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.journal import HOUR
from gpuyard.domain.pci import PciDevice
from gpuyard.inventory.history import journal_page, usage
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocations import KubeletUsage, PodDevice
from gpuyard.kubeletplugin.journal import clock
from gpuyard.kubeletplugin.journal.recorder import JournalRecorder
from gpuyard.kubeletplugin.journal.store import JournalStore
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors import registry

GPU = Gpu("nvidia", PciDevice(SLOTS[0], 0x10DE), uuid="GPU-0")
START = 1_800_000_000
both_ways = pytest.mark.parametrize("step", [8 * HOUR, -8 * HOUR])


class Machines:
    """A node and a controller, each with a wall clock that is wrong by some amount."""

    def __init__(self, folder, database):
        self.true_time = START
        self.booted = START - 100
        self.node_error = 0
        self.controller_error = 0
        self.journal = JournalStore(folder / "journal", "node")
        self.writer = HistoryWriter(database, "id", "east")

    @asynccontextmanager
    async def agent(self, *pods):
        self.node = StateStore("node", AgentConfig(["nvidia"]))
        kubelet = ControlLoop("kubelet", None, None)
        kubelet.problem = None
        attribution = GpuAttribution(registry.vendor_profiles().values())
        self.recorder = JournalRecorder(
            self.journal, self.node, kubelet, attribution, "host/node", UtilizationTracker(5)
        )
        running = asyncio.create_task(self.recorder.loop.run())
        await self.run(0, *pods)
        yield
        await self.recorder.close()
        running.cancel()

    async def run(self, seconds, *pods):
        devices = frozenset(PodDevice(pod, NVIDIA_GPU, GPU.uuid) for pod in pods)
        self.node.update(is_leader=True, usage=KubeletUsage(devices), gpus={"nvidia": [GPU], "intel": []})
        await self.recorder.loop.run_and_wait()
        assert self.recorder.loop.problem is None
        self.true_time += seconds

    async def pull(self):
        asked = self.writer.cursor("node")
        now = self.true_time + self.controller_error
        try:
            read = await self.recorder.read(*asked, 0, now)
        except GpuyardError:
            read = await self.recorder.read(*asked, 0, now)
        self.writer.ingest("node", asked, journal_page.parse(json.dumps(read).encode()), now)

    async def billed(self):
        """Return each pod's seconds, as the controller would tell them now."""
        await self.run(1)
        await self.pull()
        now = self.true_time + self.controller_error
        rows = usage.gpu_hours(self.writer.database, 0, now, ["pod"], now)["rows"]
        return {row["pod"]: round(row["hours"] * HOUR) for row in rows if row["state"] == "allocated"}


@pytest.fixture
def machines(tmp_path, monkeypatch):
    with closing(Database(tmp_path)) as database:
        found = Machines(tmp_path, database)
        monkeypatch.setattr(time, "time", lambda: found.true_time + found.node_error)
        monkeypatch.setattr(clock, "uptime", lambda: found.true_time - found.booted)
        monkeypatch.setattr(clock, "boot_id", lambda: str(found.booted))
        yield found


@both_ways
@pytest.mark.parametrize("case", ["goes wrong", "is put right", "steps with the controller's"])
@pytest.mark.parametrize("watched", [True, False])
def test_a_pod_is_billed_for_its_time_when_the_nodes_clock(machines, step, case, watched):
    async def scenario():
        machines.node_error = -step if case == "is put right" else 0
        async with machines.agent():
            await machines.run(10, "a/job")
            if watched:
                await machines.pull()
            machines.node_error += step
            machines.controller_error = step if case == "steps with the controller's" else 0
            await machines.run(9, "a/job")
            if watched:
                await machines.pull()
            await machines.run(10, "a/job")
            await machines.run(5, "a/next")
            return await machines.billed()

    assert asyncio.run(scenario()) == {"job": 29, "next": 5}


@both_ways
@pytest.mark.parametrize("reboots", [False, True])
def test_a_step_while_no_agent_runs_moves_neither_the_earlier_pod_nor_the_later(machines, step, reboots):
    async def scenario():
        async with machines.agent():
            await machines.pull()
            await machines.run(29, "a/before")
        machines.node_error = step
        machines.true_time += 300
        machines.booted = machines.true_time - 60 if reboots else machines.booted
        async with machines.agent():
            await machines.run(7, "a/after")
            return await machines.billed()

    assert asyncio.run(scenario()) == {"before": 29, "after": 7}
    gaps = [entry for entry in machines.journal.read("", 0, 0)["spans"] if entry["kind"] == "gap"]
    assert [(gap["started"] - START, gap["ended"] - START) for gap in gaps] == [(29, 329)]


def test_a_request_that_waited_for_a_paused_agent_does_not_set_its_clock(machines):
    journal_clock = clock.JournalClock()
    with pytest.raises(GpuyardError, match=r"the node's clock is \+600 s from the controller's"):
        journal_clock.correction(START - 600)
    assert journal_clock.correction(START).seconds == 0
