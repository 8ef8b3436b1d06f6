"""The history's store through a backup server and back, and what answers say of a store that is not whole."""

import asyncio
import json
import sqlite3
from contextlib import ExitStack, asynccontextmanager, closing

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl import accounts as account_tables
from gpuyard.cli.kubectl import records
from gpuyard.cli.kubectl.shared import render
from gpuyard.cli.kubectl.shared.output import Output
from gpuyard.controller.history import query_server
from gpuyard.controller.history.backup.client import BackupClient
from gpuyard.domain import journal as journal_api
from gpuyard.domain.journal import HOUR, EntryKind
from gpuyard.inventory.history import journal_page, replication, usage
from gpuyard.inventory.history.backup_server import BackupServer, digest
from gpuyard.inventory.history.coverage import IngestProgress, QueryScope, incomplete_reasons
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.merge import merge
from gpuyard.inventory.history.outbox import Outbox
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kubeletplugin.journal.store import JournalStore

TABLES = ("clusters", "sources", "spans", "outbox", "exported")


@pytest.fixture
def store(tmp_path):
    with ExitStack() as stack:

        def make(name, *, enrolled=True):
            scribe = HistoryWriter(
                stack.enter_context(closing(Database(tmp_path / name))), "id", "east", ("log",)
            )
            if enrolled:
                scribe.register_cluster()
            return scribe

        yield make


class GpuNode:
    def __init__(self, folder, name, **options):
        self.name, self.journal = name, JournalStore(folder / name, name, **options)

    def record(self, hour, pod=None):
        card = {"slot": "0000:18:00.0", "serial": self.name}
        wanted = {
            EntryKind.PLACEMENT: {"": card},
            EntryKind.HOLD: {pod: card | {"pod": f"a/{pod}"}} if pod else {},
            EntryKind.CENSUS: {"": {"serials": [["", self.name]]}},
        }
        self.journal.record(wanted, hour * HOUR)

    def read_by(self, scribe, hour):
        asked = scribe.cursor(self.name)
        read = journal_page.parse(json.dumps(self.journal.read(*asked, hour * HOUR)).encode())
        scribe.ingest(self.name, asked, read, hour * HOUR)


def hours(scribe, hour):
    rows = usage.gpu_hours(scribe.database, 0, hour * HOUR, ["pod"], hour * HOUR)["rows"]
    return {row["pod"] or row["state"]: row["hours"] for row in rows}


def waiting(scribe):
    return sorted(batch.node for batch in Outbox(scribe.database, "id", "log").oldest(100).values())


def content(file):
    with closing(sqlite3.connect(file)) as db:
        return [db.execute(f"SELECT rowid, * FROM gpuyard_{table}").fetchall() for table in TABLES]


def lacks(scribe, since, until, now, **progress):
    scope = QueryScope(None if since is None else since * HOUR, until * HOUR)
    found = incomplete_reasons(scribe.database, scope, IngestProgress("id", **progress), now * HOUR)
    return [each["reason"] for each in found]


@asynccontextmanager
async def served(folder):
    async with TestServer(BackupServer(folder, digest("secret")).app) as server:
        yield str(server.make_url(history.BACKUP_PATH))


def test_a_deleted_nodes_hours_and_waiting_exports_reach_the_next_controller(store, tmp_path, monkeypatch):
    first, second = store("first"), store("second", enrolled=False)
    gone, staying = GpuNode(tmp_path, "gone"), GpuNode(tmp_path, "staying")

    async def scenario():
        async with served(tmp_path / "backup") as url:
            client = BackupClient(first.database, "secret")
            await client.restore(url)
            staying.record(0)
            staying.read_by(first, 1)
            await client.save_all(url)
            gone.record(0, "train")
            gone.read_by(first, 2)
            assert await client.save_changes(url)
            first.retire_node("gone", 2 * HOUR)
            staying.read_by(first, 2)
            Outbox(first.database, "id", "log").remove([1])
            assert await client.save_changes(url)
            assert content(tmp_path / "backup" / history.FILE_NAME) == content(first.database.file)
            assert replication.read_changes(first.database.file) == ({}, 0)

            monkeypatch.setattr(replication, "MAX_CHANGES", 0)
            first.register_cluster()
            assert not await client.save_changes(url)
        async with served(tmp_path / "backup") as url:
            await BackupClient(second.database, "secret").restore(url)

    asyncio.run(scenario())
    assert (hours(second, 2), waiting(second)) == ({"train": 2, "free": 2}, ["gone"])


def test_the_backup_needs_the_token_and_a_damaged_or_later_one_is_not_destroyed(store, tmp_path):
    scribe, file = store("store"), tmp_path / "backup" / history.FILE_NAME

    async def scenario():
        async with served(file.parent) as url:
            await (client := BackupClient(scribe.database, "secret")).save_all(url)
            for verb in ("GET", "PUT", "PATCH", "DELETE"):
                for headers in ({}, {"Authorization": f"Bearer {digest('secret')}"}):
                    async with aiohttp.request(verb, url, headers=headers) as response:
                        assert response.status == 401
            with replication.open_database(file) as db:
                db.execute("UPDATE gpuyard_version SET version_num = '99'")
            with pytest.raises(GpuyardError, match="from a later release"):
                await client.restore(url)
            file.write_bytes(b"x" * 5000)
            await client.restore(url)

    asyncio.run(scenario())
    assert [kept.read_bytes() for kept in file.parent.glob("history.db*")] == [b"x" * 5000]


@pytest.mark.parametrize("into", ["earlier", "later"])
def test_a_backup_that_turns_up_late_adds_what_was_missing_and_nothing_twice(store, tmp_path, into):
    stores = {name: store(name) for name in ("earlier", "later")}
    earlier, later = stores.values()
    gone, staying = GpuNode(tmp_path, "gone"), GpuNode(tmp_path, "staying", limit=1)
    gone.record(0, "deleted")
    gone.read_by(earlier, 1)
    earlier.retire_node("gone", HOUR)
    for hour, pod in enumerate(("first", "second", "third")):
        staying.record(hour, pod)
        staying.read_by(earlier, hour)
    earlier.note_recording(0, 2 * HOUR)
    staying.record(3, "fourth")
    later.note_recording(2 * HOUR + 10, 4 * HOUR)
    staying.read_by(later, 4)
    assert lacks(later, 0, 4, 4) == ["NotRecorded", "Gaps"]

    merged = stores.pop(into)
    (other,) = stores.values()
    for attempt in ("once", "again"):
        (tmp_path / attempt).mkdir()
        replication.snapshot(other.database.file, tmp_path / attempt / history.FILE_NAME)
        merge(merged.database, tmp_path / attempt)
        assert hours(merged, 4) == dict.fromkeys(("deleted", "first", "second", "third", "fourth"), 1)
        assert (waiting(merged), lacks(merged, 1, 4, 4)) == (["gone", "staying"], [])


def test_the_store_of_an_old_controllers_pod_covers_only_that_pods_life(store, tmp_path):
    old, new, node = store("old"), store("new", enrolled=False), GpuNode(tmp_path, "node")
    node.record(0, "train")
    node.read_by(old, 3)
    merge(new.database, old.database.file.parent, began=HOUR)
    assert (hours(new, 3), lacks(new, 0, 3, 3), lacks(new, 1, 3, 3)) == ({"train": 3}, ["NotRecorded"], [])


def test_only_a_period_that_the_record_does_not_cover_is_incomplete(store, tmp_path):
    scribe, node = store("store"), GpuNode(tmp_path, "node")
    scribe.note_recording(HOUR, 2 * HOUR)
    node.record(1)
    scribe.note_recording(2 * HOUR + 100, 3 * HOUR)
    scribe.note_recording(4 * HOUR, 6 * HOUR)
    node.read_by(scribe, 5)
    periods = {(0, 2): ["NotRecorded"], (1, 3): [], (None, 3): [], (2, 5): ["NotRecorded"], (4, 5): []}
    assert {period: lacks(scribe, *period, 6) for period in periods} == periods
    assert lacks(scribe, 4, 6, 6) == lacks(scribe, 4, 5, 6, unread=["never read"]) == ["JournalsUnread"]
    assert [lacks(scribe, 4, until, 6, catching_up=["node"]) for until in (5, 6)] == [[], ["CatchingUp"]]

    scribe.note_unread("node", 4 * HOUR, 5 * HOUR)
    assert lacks(scribe, 4, 5, 6) == []
    scribe.note_unread("brief", 4 * HOUR, 5 * HOUR)
    assert lacks(scribe, 4, 5, 6) == ["Gaps"]
    scribe.prune(1.5 * HOUR)
    assert (lacks(scribe, 1, 2, 6), lacks(scribe, 1.5, 2, 6)) == (["NotRecorded"], [])


def test_a_journal_that_is_read_only_in_part_bills_no_open_hold(store, tmp_path, monkeypatch):
    monkeypatch.setattr(journal_api, "PAGE_SIZE", 2)
    scribe, node = store("store"), GpuNode(tmp_path, "node")
    scribe.note_recording(0, 9 * HOUR)
    node.record(0, "first")
    node.read_by(scribe, 9)
    assert (hours(scribe, 9), lacks(scribe, 0, 9, 9)) == ({"unknown": 9}, ["JournalsUnread"])
    node.read_by(scribe, 9)
    assert (hours(scribe, 9), lacks(scribe, 0, 9, 9)) == ({"first": 9}, [])


def test_every_answer_says_what_it_lacks_in_every_format(store, tmp_path, capsys):
    scribe, node = store("store"), GpuNode(tmp_path, "node")
    node.record(0, "train")
    scribe.note_recording(0, HOUR)
    node.read_by(scribe, 1)
    progress = IngestProgress("id", catching_up=["node"], restoring=["The backup is away."])
    app = web.Application()
    handlers = query_server.handlers(scribe.database, dict, lambda: progress, lambda: HOUR + 1)
    app.add_routes(web.get(*route) for route in handlers.items())
    commands = {
        f"{history.FIND_PATH}?gpu=node": records.places,
        f"{history.TIMELINE_PATH}?pod=a/train": records.timeline,
        f"{history.REPORT_PATH}?gpu=node": records.report,
        history.USAGE_PATH: lambda answer: account_tables.usage(answer, [], None),
        f"{history.IDLE_PATH}?for=60": lambda answer: account_tables.idle(answer, None),
    }

    async def ask(*paths):
        async with TestServer(app) as server, aiohttp.ClientSession(server.make_url("")) as session:
            return [await (await session.get(path)).text() for path in paths]

    *answers, missing = asyncio.run(ask(*commands, f"{history.FIND_PATH}?gpu=other"))
    said = [
        "Incomplete: The backup is away.",
        "Incomplete: The controller is still reading the journals of 1 node: node.",
    ]
    assert missing.splitlines() == ["the history has no GPU other", *said]
    for text, answer_of in zip(answers, commands.values(), strict=True):
        shown = {}
        for output in (Output.TABLE, Output.CSV, Output.JSON):
            render.print_result(answer_of(json.loads(text)), output)
            shown[output] = capsys.readouterr()
        assert shown[Output.TABLE].out.splitlines()[-2:] == shown[Output.CSV].err.splitlines() == said
        reasons = [each["reason"] for each in json.loads(shown[Output.JSON].out)["incomplete"]]
        assert (reasons, "Incomplete" in shown[Output.CSV].out) == (["Restoring", "CatchingUp"], False)
