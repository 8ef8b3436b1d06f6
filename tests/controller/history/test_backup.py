"""The history's round trip through a backup server, and what answers say of a history that is incomplete."""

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
from gpuyard.cli.kubectl.commands.find import render_locations
from gpuyard.cli.kubectl.commands.history import render_timeline
from gpuyard.cli.kubectl.commands.idle import render_idle
from gpuyard.cli.kubectl.commands.report import render_report
from gpuyard.cli.kubectl.commands.usage import render_usage
from gpuyard.cli.kubectl.shared import render
from gpuyard.cli.kubectl.shared.output import Output
from gpuyard.controller.history.backup.client import BackupClient
from gpuyard.controller.history.query_server import QueryServer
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
def new_writer(tmp_path):
    with ExitStack() as stack:

        def make(name, *, registered=True):
            database = stack.enter_context(closing(Database(tmp_path / name)))
            writer = HistoryWriter(database, "id", "east", ("log",))
            if registered:
                writer.register_cluster()
            return writer

        yield make


class GpuNode:
    def __init__(self, folder, name, **options):
        self.name = name
        self.journal = JournalStore(folder / name, name, **options)

    def record(self, hour, pod=None):
        gpu = {"slot": "0000:18:00.0", "serial": self.name}
        wanted = {
            EntryKind.PLACEMENT: {"": gpu},
            EntryKind.HOLD: {pod: gpu | {"pod": f"a/{pod}"}} if pod else {},
            EntryKind.CENSUS: {"": {"serials": [["", self.name]]}},
        }
        self.journal.record(wanted, hour * HOUR)

    def read_by(self, writer, hour):
        asked = writer.cursor(self.name)
        read = journal_page.parse(json.dumps(self.journal.read(*asked, hour * HOUR)).encode())
        writer.ingest(self.name, asked, read, hour * HOUR)


def hours(writer, hour):
    rows = usage.gpu_hours(writer.database, 0, hour * HOUR, ["pod"], hour * HOUR)["rows"]
    return {row["pod"] or row["state"]: row["hours"] for row in rows}


def waiting(writer):
    return sorted(batch.node for batch in Outbox(writer.database, "id", "log").oldest(100).values())


def content(file):
    with closing(sqlite3.connect(file)) as db:
        return [db.execute(f"SELECT rowid, * FROM gpuyard_{table}").fetchall() for table in TABLES]


def lacks(writer, since, until, now, **progress):
    scope = QueryScope(None if since is None else since * HOUR, until * HOUR)
    found = incomplete_reasons(writer.database, scope, IngestProgress("id", **progress), now * HOUR)
    return [each["reason"] for each in found]


@asynccontextmanager
async def served(folder):
    async with TestServer(BackupServer(folder, digest("secret")).app) as server:
        yield str(server.make_url(history.BACKUP_PATH))


def test_a_deleted_nodes_records_reach_the_next_controller(new_writer, tmp_path):
    first = new_writer("first")
    second = new_writer("second", registered=False)
    gone = GpuNode(tmp_path, "gone")
    staying = GpuNode(tmp_path, "staying")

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
        async with served(tmp_path / "backup") as url:
            await BackupClient(second.database, "secret").restore(url)

    asyncio.run(scenario())
    assert hours(second, 2) == {"train": 2, "free": 2}
    assert waiting(second) == ["gone"]


def with_saved_backup(writer, folder, scenario):
    """Save the whole database to a backup server in `folder`, and then run `scenario(client, url)`."""

    async def run():
        async with served(folder) as url:
            client = BackupClient(writer.database, "secret")
            await client.save_all(url)
            await scenario(client, url)

    asyncio.run(run())


def test_too_many_changes_need_a_whole_new_copy(new_writer, tmp_path, monkeypatch):
    writer = new_writer("database")

    async def scenario(client, url):
        monkeypatch.setattr(replication, "MAX_CHANGES", 0)
        writer.register_cluster()
        assert not await client.save_changes(url)

    with_saved_backup(writer, tmp_path / "backup", scenario)


def test_the_backup_server_needs_the_token(new_writer, tmp_path):
    async def scenario(_, url):
        for verb in ("GET", "PUT", "PATCH", "DELETE"):
            for headers in ({}, {"Authorization": f"Bearer {digest('secret')}"}):
                async with aiohttp.request(verb, url, headers=headers) as response:
                    assert response.status == 401

    with_saved_backup(new_writer("database"), tmp_path / "backup", scenario)


def test_a_backup_from_a_later_release_is_refused(new_writer, tmp_path):
    file = tmp_path / "backup" / history.FILE_NAME

    async def scenario(client, url):
        with replication.open_database(file) as db:
            db.execute("UPDATE gpuyard_version SET version_num = '99'")
        with pytest.raises(GpuyardError, match="from a later release"):
            await client.restore(url)

    with_saved_backup(new_writer("database"), file.parent, scenario)


def test_a_damaged_backup_is_not_destroyed(new_writer, tmp_path):
    file = tmp_path / "backup" / history.FILE_NAME

    async def scenario(client, url):
        file.write_bytes(b"x" * 5000)
        await client.restore(url)

    with_saved_backup(new_writer("database"), file.parent, scenario)
    assert [kept.read_bytes() for kept in file.parent.glob("history.db*")] == [b"x" * 5000]


@pytest.mark.parametrize("into", ["earlier", "later"])
def test_a_backup_that_turns_up_late_adds_only_what_was_missing(new_writer, tmp_path, into):
    stores = {name: new_writer(name) for name in ("earlier", "later")}
    earlier, later = stores.values()
    gone = GpuNode(tmp_path, "gone")
    staying = GpuNode(tmp_path, "staying", limit=1)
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
        assert waiting(merged) == ["gone", "staying"]
        assert lacks(merged, 1, 4, 4) == []


def test_the_database_of_an_old_controllers_pod_covers_only_that_pods_life(new_writer, tmp_path):
    old = new_writer("old")
    new = new_writer("new", registered=False)
    node = GpuNode(tmp_path, "node")
    node.record(0, "train")
    node.read_by(old, 3)
    merge(new.database, old.database.file.parent, began=HOUR)
    assert hours(new, 3) == {"train": 3}
    assert lacks(new, 0, 3, 3) == ["NotRecorded"]
    assert lacks(new, 1, 3, 3) == []


@pytest.fixture
def interrupted(new_writer, tmp_path):
    """A history that was recorded in hours 1 to 3 and 4 to 6, and whose one journal was read at hour 5."""
    writer = new_writer("database")
    node = GpuNode(tmp_path, "node")
    writer.note_recording(HOUR, 2 * HOUR)
    node.record(1)
    writer.note_recording(2 * HOUR + 100, 3 * HOUR)
    writer.note_recording(4 * HOUR, 6 * HOUR)
    node.read_by(writer, 5)
    return writer


def test_only_a_period_that_was_not_recorded_is_incomplete(interrupted):
    periods = {(0, 2): ["NotRecorded"], (1, 3): [], (None, 3): [], (2, 5): ["NotRecorded"], (4, 5): []}
    assert {period: lacks(interrupted, *period, 6) for period in periods} == periods


def test_a_period_with_an_unread_journal_is_incomplete(interrupted):
    assert lacks(interrupted, 4, 6, 6) == ["JournalsUnread"]
    assert lacks(interrupted, 4, 5, 6, unread=["never read"]) == ["JournalsUnread"]


def test_a_journal_that_is_being_read_affects_only_the_time_since_its_last_page(interrupted):
    assert lacks(interrupted, 4, 5, 6, catching_up=["node"]) == []
    assert lacks(interrupted, 4, 6, 6, catching_up=["node"]) == ["CatchingUp"]


def test_a_deleted_node_leaves_a_gap_only_if_its_journal_was_never_read(interrupted):
    interrupted.note_unread("node", 4 * HOUR, 5 * HOUR)
    assert lacks(interrupted, 4, 5, 6) == []
    interrupted.note_unread("brief", 4 * HOUR, 5 * HOUR)
    assert lacks(interrupted, 4, 5, 6) == ["Gaps"]


def test_a_pruned_period_is_incomplete(interrupted):
    interrupted.prune(1.5 * HOUR)
    assert lacks(interrupted, 1, 2, 6) == ["NotRecorded"]
    assert lacks(interrupted, 1.5, 2, 6) == []


def test_a_journal_that_is_read_only_in_part_bills_no_open_allocation(new_writer, tmp_path, monkeypatch):
    monkeypatch.setattr(journal_api, "PAGE_SIZE", 2)
    writer = new_writer("database")
    node = GpuNode(tmp_path, "node")
    writer.note_recording(0, 9 * HOUR)
    node.record(0, "first")
    node.read_by(writer, 9)
    assert hours(writer, 9) == {"unknown": 9}
    assert lacks(writer, 0, 9, 9) == ["JournalsUnread"]
    node.read_by(writer, 9)
    assert hours(writer, 9) == {"first": 9}
    assert lacks(writer, 0, 9, 9) == []


CAVEATS = [
    "Incomplete: The backup is away.",
    "Incomplete: The controller is still reading the journals of 1 node: node.",
]


@pytest.fixture
def ask(new_writer, tmp_path):
    """Send a query to a controller that is still restoring its backup and reading a journal."""
    writer = new_writer("database")
    node = GpuNode(tmp_path, "node")
    node.record(0, "train")
    writer.note_recording(0, HOUR)
    node.read_by(writer, 1)
    progress = IngestProgress("id", catching_up=["node"], restoring=["The backup is away."])

    async def get(path):
        app = web.Application()
        handlers = QueryServer(writer.database, dict, lambda: progress, lambda: HOUR + 1).handlers()
        app.add_routes(web.get(*route) for route in handlers.items())
        async with TestServer(app) as server, aiohttp.ClientSession(server.make_url("")) as session:
            return await (await session.get(path)).text()

    return lambda path: asyncio.run(get(path))


def test_an_answer_with_no_match_says_what_it_lacks(ask):
    assert ask(f"{history.FIND_PATH}?gpu=other").splitlines() == ["the history has no GPU other", *CAVEATS]


RESULTS = {
    f"{history.FIND_PATH}?gpu=node": render_locations,
    f"{history.TIMELINE_PATH}?pod=a/train": render_timeline,
    f"{history.REPORT_PATH}?gpu=node": render_report,
    history.USAGE_PATH: lambda answer: render_usage(answer, [], None),
    f"{history.IDLE_PATH}?for=60": lambda answer: render_idle(answer, None),
}


@pytest.mark.parametrize("path", RESULTS)
def test_every_answer_says_what_it_lacks_in_every_format(ask, capsys, path):
    text = ask(path)
    shown = {}
    for output in (Output.TABLE, Output.CSV, Output.JSON):
        render.print_result(RESULTS[path](json.loads(text)), output)
        shown[output] = capsys.readouterr()
    assert shown[Output.TABLE].out.splitlines()[-2:] == CAVEATS
    assert shown[Output.CSV].err.splitlines() == CAVEATS
    assert "Incomplete" not in shown[Output.CSV].out
    reasons = [entry["reason"] for entry in json.loads(shown[Output.JSON].out)["incomplete"]]
    assert reasons == ["Restoring", "CatchingUp"]
