"""A step of a clock changes no pod's hours, from the agent's recorder to the controller's sums."""

import asyncio
import json
import time
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from e2e.sandbox.names import NVIDIA_GPU, SLOTS
from gpuyard.api.errors import GpuyardError
from gpuyard.controller.agent_client import AgentAddress, AgentClient
from gpuyard.controller.history import clock as controller_clock
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.controller.history.ingester import JournalReader
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.journal import HOUR, PATH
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
    """A node and a controller, each with a clock that is wrong by some amount."""

    def __init__(self, folder, database):
        self.true_time, self.booted, self.node_error, self.controller_error = START, START - 100, 0, 0
        self.journal, self.scribe = (
            JournalStore(folder / "journal", "node"),
            HistoryWriter(database, "id", "east"),
        )

    @asynccontextmanager
    async def agent(self, *pods):
        self.node, kubelet = StateStore("node", AgentConfig(["nvidia"])), ControlLoop("kubelet", None, None)
        kubelet.problem, attribution = None, GpuAttribution(registry.vendor_profiles().values())
        self.recorder = JournalRecorder(
            self.journal, self.node, kubelet, attribution, "host/node", UtilizationTracker(5)
        )
        running = asyncio.create_task(self.recorder.loop.run())
        await self.run(0, *pods)
        yield
        await self.recorder.close()
        running.cancel()

    async def run(self, seconds, *pods):
        uses = frozenset(PodDevice(pod, NVIDIA_GPU, GPU.uuid) for pod in pods)
        self.node.update(is_leader=True, usage=KubeletUsage(uses), gpus={"nvidia": [GPU], "intel": []})
        await self.recorder.loop.run_and_wait()
        assert self.recorder.loop.problem is None
        self.true_time += seconds

    async def pull(self):
        asked, now = self.scribe.cursor("node"), self.true_time + self.controller_error
        try:
            read = await self.recorder.read(*asked, 0, now)
        except GpuyardError:
            read = await self.recorder.read(*asked, 0, now)
        self.scribe.ingest("node", asked, journal_page.parse(json.dumps(read).encode()), now)

    async def billed(self):
        """Return each pod's seconds, as the controller would tell them now."""
        await self.run(1)
        await self.pull()
        now = self.true_time + self.controller_error
        rows = usage.gpu_hours(self.scribe.database, 0, now, ["pod"], now)["rows"]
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
        machines.node_error, machines.true_time = step, machines.true_time + 300
        machines.booted = machines.true_time - 60 if reboots else machines.booted
        async with machines.agent():
            await machines.run(7, "a/after")
            return await machines.billed()

    assert asyncio.run(scenario()) == {"before": 29, "after": 7}
    gaps = [span for span in machines.journal.read("", 0, 0)["spans"] if span["kind"] == "gap"]
    assert [(gap["started"] - START, gap["ended"] - START) for gap in gaps] == [(29, 329)]


def test_a_request_that_waited_for_a_paused_agent_does_not_set_its_clock(machines):
    journal_clock = clock.JournalClock()
    with pytest.raises(GpuyardError, match=r"the node's clock is \+600 s from the controller's"):
        journal_clock.correction(START - 600)
    assert journal_clock.correction(START).seconds == 0


@both_ways
def test_the_controller_follows_its_clocks_step_only_with_most_of_the_nodes(machines, step):
    history_clock = controller_clock.HistoryClock()
    for node in "abc":
        history_clock.record_node_time(node, START)
    machines.node_error = step
    history_clock.record_node_time("a", START + step)
    assert (round(history_clock.now()), history_clock.skewed_nodes()) == (START, ["a"])
    history_clock.record_node_time("b", START + step)
    assert (history_clock.now(), history_clock.skewed_nodes()) == (START + step, ["c"])
    for node in "abc":
        history_clock.record_node_time(node, 0)
    assert history_clock.now() == START + step


@both_ways
def test_a_node_that_boots_after_a_step_of_only_the_controllers_clock_gets_the_historys_time(machines, step):
    history_clock, told = controller_clock.HistoryClock(), []
    for node in "abc":
        history_clock.record_node_time(node, START)
    machines.node_error = step

    async def agent(request):
        told.append(int(request.query["now"]) - START)
        # The first answer is from before the agent has checked its clock.
        return web.json_response(machines.journal.read("", 0, START) | {"now": START if told[1:] else None})

    async def token(*_):
        return {"status": {"token": "secret"}}

    async def scenario():
        (app := web.Application()).router.add_get(PATH, agent)
        chronicle = SimpleNamespace(
            store=AsyncDatabase(machines.scribe.database),
            scribe=machines.scribe,
            clock=history_clock,
            large_pages=asyncio.Semaphore(),
            upkeep=ControlLoop("upkeep", None, None),
        )
        async with TestServer(app) as server, aiohttp.ClientSession() as session:
            client, address = (
                SimpleNamespace(timeout=10, create=token),
                AgentAddress(server.host, server.port),
            )
            follower = JournalReader(
                "node", AgentClient(client, session, "gpuyard", "node", address), chronicle
            )
            running = asyncio.create_task(follower.run())
            for _ in range(3):
                await follower.loop.run_and_wait()
            running.cancel()

    asyncio.run(scenario())
    # A clock that has been checked is told of the step, so that it can follow if its node makes it too.
    assert told[:3] == pytest.approx([0, 0, step], abs=60)
