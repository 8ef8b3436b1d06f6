"""Ingesting journals into the history, on SQLite and on PostgreSQL."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from sqlalchemy import inspect, text

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.journal import HOUR, EntryKind
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.inventory.history import journal_page, queries, tables, usage
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.outbox import Outbox
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kubeletplugin.journal.store import JournalStore
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker

GPU = {"slot": "0000:18:00.0", "uuid": "GPU-A1", "serial": "111"}


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "history"
    postgres = request.getfixturevalue("postgres")
    return postgres.url(postgres.database)


@pytest.fixture
def writer(place):
    writer = HistoryWriter(Database(place), "uid-1", "east", ("log",))
    writer.register_cluster()
    yield writer
    writer.database.close()


def record(journal, now, pod=None, gpu=GPU):
    census = {"machine": "na", "serials": [["", gpu["serial"]]]}
    holds = {pod: gpu | {"pod": pod}} if pod else {}
    journal.record(
        {EntryKind.PLACEMENT: {"": gpu}, EntryKind.HOLD: holds, EntryKind.CENSUS: {"": census}}, now, {}
    )


def ingest(writer, journal, now, node="n1"):
    asked = writer.cursor(node)
    read = journal_page.parse(json.dumps(journal.read(*asked, now)).encode())
    writer.ingest(node, asked, read, now)
    return asked, read


def timeline(writer, now, gpu="111", since=0):
    """Return a GPU's history, with times as seconds into the first minute of 1970."""
    entries = queries.history(writer.database, "gpu", gpu, since, now)["entries"]
    return [
        (e.get("pod", e["kind"]), int(e["start"][-3:-1]), e["end"] and int(e["end"][-3:-1])) for e in entries
    ]


def test_usage_is_counted_alike_in_both_stores(writer, tmp_path):
    journal = JournalStore(tmp_path / "journal", "n1")
    for hour, pod in ((1, None), (2, "vision/train"), (4, "vision/train")):
        record(journal, hour * HOUR, pod)
    utilization = UtilizationTracker(5)
    for moment in range(2 * HOUR, 4 * HOUR, 5):
        samples = {GPU["slot"]: Sample(moment, {Measure.BUSY: 0.02})}
        utilization.add_samples({(GPU["slot"], "vision/train")}, samples, moment)
    utilization.flush(now := 4 * HOUR)
    journal.upsert_ended(utilization.take_entries(), now)
    ingest(writer, journal, now)
    rows = usage.gpu_hours(writer.database, 0, now, ["namespace"], now)["rows"]
    assert [(row["state"], row["namespace"], row["hours"], row.get("busyHours")) for row in rows] == [
        ("allocated", "vision", 2, pytest.approx(0.04, abs=0.001)),
        ("free", "", 1, None),
    ]
    (idle,) = usage.idle_gpus(writer.database, HOUR, 0.05, now)["gpus"]
    assert idle["pod"] == "vision/train"
    assert idle["verdict"] == "idle"


def waiting(writer, exporter="log"):
    return [batch.time for batch in Outbox(writer.database, writer.cluster, exporter).oldest(100).values()]


def test_a_page_that_comes_late_or_twice_changes_nothing(writer, tmp_path):
    journal = JournalStore(tmp_path / "journal", "n1")
    record(journal, 1, "a/p")
    stale = ingest(writer, journal, 2)
    record(journal, 3)
    ingest(writer, journal, 4)
    writer.ingest("n1", *stale, 5)
    assert timeline(writer, 6) == [("placement", 1, None), ("a/p", 1, 3)]
    assert waiting(writer) == [1]


def test_a_node_that_sends_anothers_journal_changes_nothing_of_that_nodes(writer, tmp_path):
    record(journal := JournalStore(tmp_path / "journal", "n1"), 10, "vision/train")
    ingest(writer, journal, 10)
    record(journal, 20)
    ingest(writer, journal, 20, node="n2")
    (allocation,) = usage.current_allocations(writer.database, "n1", 20)["holds"]
    assert allocation["pod"] == "vision/train"
    assert usage.current_allocations(writer.database, "n2", 21)["holds"] == []


def test_each_way_of_missing_records_is_a_gap(writer, tmp_path):
    journal = JournalStore(tmp_path / "journal", "n1", limit=1)
    record(journal, 1, "a/lost-end")
    ingest(writer, journal, 2)
    for now, pod in ((3, "a/lost"), (4, "a/kept"), (5, None)):
        record(journal, now, pod)
    ingest(writer, journal, 6)
    assert timeline(writer, 7) == [
        ("placement", 1, None),
        ("a/lost-end", 1, 2),
        ("gap", 2, 4),
        ("a/kept", 4, 5),
    ]

    (tmp_path / "journal").unlink()
    record(journal, 10)
    ingest(writer, journal, 11)
    assert timeline(writer, 12, since=6) == [("placement", 1, 6), ("gap", 6, 10), ("placement", 10, None)]
    assert timeline(writer, 500)[-1] == ("gap", 11, None)
    (found,) = queries.find(writer.database, "a1", 500)["gpus"]
    assert found["present"] is False
    assert found["lastSeen"] == "1970-01-01T00:00:11Z"


def test_a_node_that_is_deleted_ends_its_entries_unless_it_returns_with_its_journal(writer, tmp_path):
    journal = JournalStore(tmp_path / "journal", "n1")
    record(journal, 1)
    ingest(writer, journal, 2)
    writer.retire_node("n1", 5)
    assert timeline(writer, 500) == [("placement", 1, 2), ("gap", 2, 5)]
    assert writer.nodes() == set()
    ingest(writer, journal, 6)
    assert timeline(writer, 7) == [("placement", 1, None)]
    assert waiting(writer) == [1]


def test_a_new_machine_under_an_old_name_is_no_replacement(writer, tmp_path):
    old, new = (JournalStore(tmp_path / name, "n1") for name in ("old", "new"))
    record(old, 1, gpu=GPU | {"machine": "i-1"})
    ingest(writer, old, 2)
    writer.retire_node("n1", 5)
    record(new, 20, gpu=GPU | {"machine": "i-2", "uuid": "GPU-B2", "serial": "222"})
    ingest(writer, new, 21)
    assert timeline(writer, 22) == [("placement", 1, 2), ("gap", 2, 5)]
    assert timeline(writer, 22, "222") == [("placement", 20, None)]


def test_a_gpu_can_return_to_a_node_that_was_off_while_it_was_away(writer, tmp_path):
    home = JournalStore(tmp_path / "home", "n1")
    away = JournalStore(tmp_path / "away", "n2")
    record(home, 1, gpu=GPU | {"run": 0})
    record(away, 10)
    away.record({EntryKind.PLACEMENT: {}}, 15)
    left, run = home.resume(20, 1)
    home.record({EntryKind.FAULT: {"": GPU | {"fault": "NoDriver"}}}, 20)
    home.record({EntryKind.FAULT: {}}, 22)
    home.record({EntryKind.PLACEMENT: {"": GPU | {"run": run}}}, 22, lambda *_: left)
    ingest(writer, home, 23)
    ingest(writer, away, 23, "n2")
    (found,) = queries.find(writer.database, "111", 24)["gpus"]
    assert found["node"] == "n1"
    assert found["present"] is True
    assert timeline(writer, 24)[-3:] == [("placement", 10, 15), ("fault", 20, 22), ("placement", 22, None)]


def test_a_full_outbox_drops_its_oldest_batches_but_never_the_newest(writer, tmp_path):
    journal = JournalStore(tmp_path / "journal", "n1")
    outbox = Outbox(writer.database, writer.cluster, "log")
    for now in range(1, 6):
        record(journal, now, gpu=GPU | {"serial": str(now)})
    ingest(writer, journal, 6)
    for limit, dropped, left in ((5, 0, [1, 2, 3, 4, 5]), (3, 2, [3, 4, 5]), (0, 2, [5])):
        assert outbox.trim(limit)[1] == dropped
        assert waiting(writer) == left


def test_each_cluster_in_a_shared_store_prunes_only_its_own_past(writer, place, tmp_path):
    west = replace(writer, cluster="uid-2", name="west")
    west.register_cluster()
    first = JournalStore(tmp_path / "first", "n1")
    second = JournalStore(tmp_path / "second", "n1")
    for each, journal, now in ((writer, first, 1), (west, second, 10)):
        record(journal, now, "a/p")
        record(journal, now + 1)
        ingest(each, journal, now + 2)
    entries = queries.history(writer.database, "gpu", "111", 0, 20)["entries"]
    assert [e["cluster"] for e in entries] == ["east", "east", "west", "west"]
    writer.prune(50)
    assert timeline(writer, 20) == [("placement", 1, 10), ("placement", 10, None), ("a/p", 10, 11)]
    assert waiting(writer) == [1]


def test_a_node_is_exported_again_when_each_exporter_is_due(writer, tmp_path):
    journal = JournalStore(tmp_path / "journal", "n1")
    record(journal, 1)
    ingest(writer, journal, 2)
    both = replace(writer, exporters=("log", "new"))
    for now, seconds in ((5, 10), (6, 10), (13, 10), (40, 0), (9000, 10)):
        both.enqueue_due_exports(seconds, now)
    assert waiting(writer) == [1, 13]
    assert waiting(writer, "new") == [5]


def test_only_a_schema_of_this_release_or_an_earlier_one_is_migrated(place):
    def version(database):
        with database.transaction() as db:
            return db.scalar(text("SELECT version_num FROM gpuyard_version"))

    databases = [Database(place) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(version, databases[:2])) == ["1", "1"]
    with databases[0].transaction() as db:
        for table in (tables.clusters, tables.sources, tables.spans, tables.outbox, tables.exported):
            assert {column["name"] for column in inspect(db).get_columns(table.name)} == set(table.c.keys())
        db.execute(text("UPDATE gpuyard_version SET version_num = '99'"))
    with pytest.raises(GpuyardError, match="from a later release, and is left as it is"):
        version(databases[2])
    assert version(databases[0]) == "99"
    for database in databases:
        database.close()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hun@ter2@host/db",
        "postgresql://me:hun/ter2@host/db",
        "postgresql://me:%ter2@h",
        "ter2",
    ],
)
def test_a_url_that_is_misread_is_refused_without_its_password(url):
    with pytest.raises(GpuyardError, match="percent-encoded") as caught:
        Database(url)
    assert "ter2" not in str(caught.value)
