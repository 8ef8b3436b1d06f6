"""Which nodes the ingester reports as silent, while their agents fail and recover."""

import asyncio
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from pydantic_core import to_json

from gpuyard.api.errors import GpuyardError
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.controller.history.clock import HistoryClock
from gpuyard.controller.history.ingester import JournalIngester
from gpuyard.controller.history.journal_reader import IngestTarget
from gpuyard.domain import journal
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kube.control_loop import cancel_and_wait
from gpuyard.kubeletplugin.journal.store import JournalStore
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(60)


class FakeAgent:
    """It answers with an empty journal, unless `error` is set."""

    def __init__(self, folder):
        self.error = None
        self._journal = JournalStore(folder, folder.name)

    @asynccontextmanager
    async def read_journal(self, journal_id, cursor, *_):
        if self.error:
            raise GpuyardError(self.error)
        yield to_json(self._journal.read(journal_id, cursor, 0))


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """It has two ready nodes, and a node counts as silent as soon as a read has failed."""
    monkeypatch.setattr(journal, "SILENCE_SECONDS", 0)
    nodes = {name: SimpleNamespace(ready=True) for name in ("a", "b")}
    agents = {name: FakeAgent(tmp_path / name) for name in nodes}
    cache = Mock(gpus_by_node=nodes, nodes=Mock(get=nodes.get))
    with closing(Database(tmp_path)) as database:
        writer = HistoryWriter(database, "id", "east")
        target = IngestTarget(AsyncDatabase(database), writer, HistoryClock(), Mock(), Mock())
        ingester = JournalIngester(SimpleNamespace(cache=cache, agents=agents), target, Mock())
        yield SimpleNamespace(nodes=nodes, agents=agents, ingester=ingester)


@asynccontextmanager
async def with_node_a_silent(fleet):
    task = asyncio.create_task(fleet.ingester.run())
    try:
        await fleet.ingester.loop.run_and_wait()
        await wait_for_silent_nodes(fleet, {})
        fleet.agents["a"].error = "the connection was refused"
        await wait_for_silent_nodes(fleet, {"a": "the connection was refused"})
        yield
    finally:
        await cancel_and_wait([task])


async def wait_for_silent_nodes(fleet, wanted):
    await until(lambda: fleet.ingester.silent_nodes() == wanted)


def test_a_node_is_silent_until_its_agent_answers_again(fleet):
    async def scenario():
        async with with_node_a_silent(fleet):
            fleet.agents["a"].error = None
            await wait_for_silent_nodes(fleet, {})

    asyncio.run(scenario())


def test_a_node_that_is_not_ready_is_not_reported(fleet):
    async def scenario():
        async with with_node_a_silent(fleet):
            fleet.nodes["a"].ready = False
            assert fleet.ingester.silent_nodes() == {}

    asyncio.run(scenario())


def test_a_node_whose_agent_has_been_removed_is_no_longer_reported(fleet):
    async def scenario():
        async with with_node_a_silent(fleet):
            del fleet.agents["a"]
            await fleet.ingester.loop.run_and_wait()
            await wait_for_silent_nodes(fleet, {})

    asyncio.run(scenario())
