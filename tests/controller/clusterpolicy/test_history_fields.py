"""The effect of the policy's `inventory` section on the history's database."""

import asyncio
import json
import time
from contextlib import aclosing, closing

import pytest
from sqlalchemy import select

from gpuyard.controller.config import Installation, Settings
from gpuyard.controller.framework.context import Context
from gpuyard.controller.history.reconciler import HistoryReconciler
from gpuyard.domain.journal import EntryKind
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.journal_page import JournalPage
from gpuyard.inventory.history.outbox import Outbox
from gpuyard.inventory.history.tables import spans
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from gpuyard.runtime.events import EventRecorder
from tests.controller.clusterpolicy.builders import spec
from tests.support.http_servers import Responder

HOUR = 3600
DAY = 24 * HOUR
CLUSTER = "uid-of-kube-system"
SETTINGS = Settings(
    kubeconfig=None,
    pod_name=None,
    metrics_address=None,
    metrics_port=0,
    resync_interval=60,
    lease_seconds=15,
    api_timeout=30,
    stall_timeout=60,
    history_dir=None,
    history_url=None,
    history_persistent=True,
    history_port=0,
)


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path)) as opened:
        yield opened


def ingest(database, entries, at):
    """Store a page of the node's journal, as the controller would have done at that time."""
    writer = HistoryWriter(database, CLUSTER, "east", ["log"])
    page = {"version": 1, "id": "journal", "began": 0, "completeSince": 0, "restarted": False, "cursor": 1}
    writer.ingest("node", writer.cursor("node"), JournalPage.model_validate(page | {"spans": entries}), at)


def reconcile(database, **inventory):
    """Reconcile the history once, in a cluster that has one node and a policy with that section."""
    namespaces = json.dumps({"metadata": {}, "items": [{"metadata": {"uid": CLUSTER}}]}).encode()

    async def load():
        return ClientConfig(host=f"http://127.0.0.1:{server.server_port}")

    async def run():
        async with aclosing(await Client.from_loader(load, 30)) as client:
            installation = Installation("gpuyard", "image")
            context = Context(client, EventRecorder(client, {}), installation, SETTINGS, database)
            reconciler = HistoryReconciler(context)
            context.cache.nodes.add_page([{"metadata": {"name": "node"}}])
            context.cache.nodes.finish_listing(1)
            context.cache.policy.spec = spec(inventory=inventory)
            await reconciler.reconcile()

    with Responder(lambda *_: (200, {}, namespaces)) as server:
        asyncio.run(run())


@pytest.mark.parametrize(("days", "kept"), [(40, ["recent", "old"]), (20, ["recent"]), (5, [])])
def test_what_ended_more_than_retention_days_ago_is_pruned(database, days, kept):
    now = time.time()
    entries = [
        {"id": serial, "kind": EntryKind.PLACEMENT, "started": 1, "ended": ended, "data": {"serial": serial}}
        for serial, ended in (("recent", now - 10 * DAY), ("old", now - 30 * DAY))
    ]
    ingest(database, entries, now)
    reconcile(database, retentionDays=days)
    placements = select(spans.c.data).where(spans.c.kind == EntryKind.PLACEMENT.value)
    with database.transaction(write=False) as connection:
        assert [
            data["serial"] for data in connection.scalars(placements.order_by(spans.c.ended.desc()))
        ] == kept


@pytest.mark.parametrize(("hours", "exports"), [(2, 2), (4, 1), (0, 1)])
def test_an_unchanged_node_is_exported_again_after_repeat_hours(database, hours, exports):
    now = time.time()
    census = {"id": "census", "kind": EntryKind.CENSUS, "started": now - 3 * HOUR, "ended": None, "data": {}}
    ingest(database, [census], now - 3 * HOUR)
    ingest(database, [], now)  # The node is still heard from.
    reconcile(database, repeatHours=hours, exporters=[{"name": "log", "type": "stdout"}])
    assert len(Outbox(database, CLUSTER, "log").oldest(10)) == exports
