"""An answer about one GPU must not take longer as the rest of the cluster's history grows."""

from contextlib import closing

import pytest
from sqlalchemy import Engine, event

from gpuyard.domain.journal import EntryKind
from gpuyard.inventory.history import queries, tables, usage
from gpuyard.inventory.history.coverage import IngestProgress, QueryScope, incomplete_reasons
from gpuyard.inventory.history.database import Database, upsert
from gpuyard.inventory.history.writer import HistoryWriter

NOW = 100
NAMES = {"slot": "0000:18:00.0", "uuid": "gpu-1", "serial": "165", "chassis": "18", "pod": "team/job"}
QUESTIONS = {
    "find": lambda database: queries.find(database, "165", NOW),
    "a GPU's history": lambda database: queries.history(database, "gpu", "node/0000:18:00.0", 0, NOW),
    "a chassis's history": lambda database: queries.history(database, "chassis", "18", 0, NOW),
    "a pod's history": lambda database: queries.history(database, "pod", "team/job", 0, NOW),
    "report": lambda database: queries.report(database, "gpu-1", NOW),
    "a node's pods": lambda database: usage.current_allocations(database, "node", NOW),
    "completeness": lambda database: incomplete_reasons(
        database, QueryScope(None, NOW, ["node"]), IngestProgress(), NOW
    ),
    "the first recording": lambda database: HistoryWriter(database, "id", "east").note_recording(0, NOW),
}


@pytest.fixture
def database(tmp_path):
    here = {"cluster": "id", "node": "node"}
    entries = [
        here | NAMES | {"id": kind.value, "kind": kind.value, "started": 1, "ended": None, "data": NAMES}
        for kind in (EntryKind.PLACEMENT, EntryKind.HOLD)
    ]
    with closing(Database(tmp_path)) as database:
        HistoryWriter(database, "id", "east").register_cluster()
        with database.transaction() as db:
            upsert(db, tables.spans, ("id",), entries)
            upsert(db, tables.sources, tuple(here), [here | {"journal": "", "cursor": 1, "heard": NOW}])
        yield database


def query_plans(database, question):
    """Return the steps in which SQLite reads the table of entries for that question."""
    steps = []

    def explain(connection, cursor, statement, parameters, *_):
        if statement.startswith("SELECT"):
            steps.extend(row[-1] for row in cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters))

    event.listen(Engine, "before_cursor_execute", explain)
    try:
        question(database)
    finally:
        event.remove(Engine, "before_cursor_execute", explain)
    return [step for step in steps if tables.spans.name in step]


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_question_does_not_read_every_entry_of_the_cluster(database, question):
    steps = query_plans(database, QUESTIONS[question])
    assert steps
    assert [step for step in steps if "(kind=?" not in step] == []
