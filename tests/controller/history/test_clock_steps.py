"""The history's clock follows a step of the controller's clock only if most nodes make it too."""

import asyncio
import time
from contextlib import closing
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuyard.controller.agent_client import AgentAddress, AgentClient
from gpuyard.controller.history import clock as controller_clock
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.controller.history.journal_reader import IngestTarget, JournalReader
from gpuyard.domain.journal import HOUR, PATH
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kubeletplugin.journal.store import JournalStore

START = 1_800_000_000
both_ways = pytest.mark.parametrize("step", [8 * HOUR, -8 * HOUR])


@pytest.fixture
def machines(tmp_path, monkeypatch):
    """The controller's wall clock is wrong by `clock_error`."""
    with closing(Database(tmp_path)) as database:
        journal = JournalStore(tmp_path / "journal", "node")
        found = SimpleNamespace(clock_error=0, journal=journal, writer=HistoryWriter(database, "id", "east"))
        monkeypatch.setattr(time, "time", lambda: START + found.clock_error)
        yield found


@both_ways
def test_the_controller_follows_its_clocks_step_only_with_most_of_the_nodes(machines, step):
    history_clock = controller_clock.HistoryClock()
    for node in "abc":
        history_clock.record_node_time(node, START)
    machines.clock_error = step
    history_clock.record_node_time("a", START + step)
    assert round(history_clock.now()) == START
    assert history_clock.skewed_nodes() == ["a"]
    history_clock.record_node_time("b", START + step)
    assert history_clock.now() == START + step
    assert history_clock.skewed_nodes() == ["c"]
    for node in "abc":
        history_clock.record_node_time(node, 0)
    assert history_clock.now() == START + step


@both_ways
def test_a_node_that_boots_after_a_step_of_only_the_controllers_clock_gets_the_historys_time(machines, step):
    history_clock = controller_clock.HistoryClock()
    told = []
    for node in "abc":
        history_clock.record_node_time(node, START)
    machines.clock_error = step

    async def agent(request):
        told.append(int(request.query["now"]) - START)
        # The first answer is from before the agent has checked its clock.
        return web.json_response(machines.journal.read("", 0, START) | {"now": START if told[1:] else None})

    async def token(*_):
        return {"status": {"token": "secret"}}

    async def scenario():
        app = web.Application()
        app.router.add_get(PATH, agent)
        database = AsyncDatabase(machines.writer.database)
        target = IngestTarget(database, machines.writer, history_clock, lambda: None, lambda: None)
        async with TestServer(app) as server, aiohttp.ClientSession() as session:
            client = SimpleNamespace(timeout=10, create=token)
            address = AgentAddress(server.host, server.port)
            reader = JournalReader("node", AgentClient(client, session, "gpuyard", "node", address), target)
            running = asyncio.create_task(reader.run())
            for _ in range(3):
                await reader.loop.run_and_wait()
            running.cancel()

    asyncio.run(scenario())
    # A clock that has been checked is told of the step, so that it can follow if its node makes it too.
    assert told[:3] == pytest.approx([0, 0, step], abs=60)
