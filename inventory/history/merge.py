"""Merges one SQLite history into another, such as a backup that is restored after recording has begun.

Both may have recorded the same nodes, for the same period or for different ones.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import select

from gpuyard.domain.journal import EntryKind
from gpuyard.inventory.history import replication
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.tables import OVERFLOW, RECORDING, RETIRED, clusters
from gpuyard.inventory.history.writer import HistoryWriter

# For a node that both have, the database that heard from it last is right wherever the two differ.
_SHARED_NODES = """CREATE TEMP TABLE shared AS
    SELECT cluster, node, m.journal = o.journal AS same_journal, min(m.heard, o.heard) AS outdated_heard,
        m.heard AS main_heard, o.heard AS other_heard, m.cursor AS main_cursor, o.cursor AS other_cursor,
        CASE WHEN o.heard > m.heard THEN 'main' ELSE 'other' END AS outdated
    FROM main.gpuyard_sources m JOIN other.gpuyard_sources o USING (cluster, node)"""
_OUTDATED = "(cluster, node) IN (SELECT cluster, node FROM shared WHERE outdated = '{this}')"
_OF_ITS_NODE = "FROM shared WHERE (shared.cluster, shared.node) = (span.cluster, span.node)"
_IS_OVERFLOW = f"kind = '{EntryKind.GAP}' AND json_extract(data, '$.reason') = :overflow"
# Each statement runs twice, with `this` and `that` standing for either database in turn.
_RECONCILE = (
    # If the other database read the journal in time, an overflow lost nothing until it last did.
    f"""UPDATE {{this}}.gpuyard_spans AS span
        SET started = min(ended, max(started, (SELECT {{that}}_heard {_OF_ITS_NODE})))
        WHERE {_IS_OVERFLOW} AND (SELECT same_journal {_OF_ITS_NODE}) AND NOT EXISTS (
            SELECT 1 FROM {{that}}.gpuyard_spans
            WHERE {_IS_OVERFLOW} AND (cluster, node) = (span.cluster, span.node) AND ended > span.started)""",
    f"DELETE FROM {{this}}.gpuyard_spans WHERE {_IS_OVERFLOW} AND started = ended",
    # A node that was taken for deleted has come back with its journal.
    f"""DELETE FROM {{this}}.gpuyard_spans AS span WHERE kind = '{EntryKind.GAP}' AND {_OUTDATED}
        AND (SELECT same_journal AND {{this}}_cursor = {RETIRED} AND {{this}}_heard = started
            {_OF_ITS_NODE})""",
    # Where both have an entry and differ, the outdated copy goes.
    f"""DELETE FROM {{this}}.gpuyard_spans AS span WHERE {_OUTDATED}
        AND EXISTS (SELECT 1 FROM {{that}}.gpuyard_spans
            WHERE id = span.id AND (started, ended, data) IS NOT (span.started, span.ended, span.data))""",
    # The outdated database's other open entries have ended, at a time that neither database knows.
    f"""UPDATE {{this}}.gpuyard_spans AS span SET ended = max(started, (SELECT outdated_heard {_OF_ITS_NODE}))
        WHERE ended IS NULL AND {_OUTDATED} AND id NOT IN (SELECT id FROM {{that}}.gpuyard_spans)""",
    f"DELETE FROM {{this}}.gpuyard_sources WHERE {_OUTDATED}",
    # Of two copies of a recording, the longer one stays.
    f"""DELETE FROM {{this}}.gpuyard_spans AS span WHERE kind = '{RECORDING}'
        AND ended < (SELECT ended FROM {{that}}.gpuyard_spans WHERE id = span.id)""",
)
_COPIED_TABLES = ("gpuyard_clusters", "gpuyard_sources", "gpuyard_spans", "gpuyard_exported")
_COPY_OUTBOX = """INSERT INTO main.gpuyard_outbox (cluster, exporter, queued, records, batch)
    SELECT cluster, exporter, queued, records, batch FROM other.gpuyard_outbox
    WHERE cluster || exporter || batch NOT IN (SELECT cluster || exporter || batch FROM main.gpuyard_outbox)
    ORDER BY id"""


def merge(database: Database, folder: Path, began: float = 0) -> None:
    """Add the database in `folder`, which is modified. It is known not to have recorded before `began`."""
    # Opening it brings its schema up to date, and refuses the schema of a later release.
    with closing(Database(folder)) as other:
        with other.transaction(write=False) as read:
            its_clusters = read.execute(select(clusters)).all()
        for cluster in its_clusters:
            HistoryWriter(other, cluster.id, cluster.name).note_earlier_recording(began)
    with database.transaction(write=False) as read:
        is_empty = read.execute(select(clusters)).first() is None
    with replication.open_database(database.file) as db:
        if is_empty:  # Copying pages is many times faster than adding rows.
            with replication.open_database(other.file) as source:
                source.backup(db)
        else:
            _add_rows(db, other.file)


def _add_rows(db: sqlite3.Connection, other: Path) -> None:
    db.execute("ATTACH ? AS other", (str(other),))
    db.execute("BEGIN IMMEDIATE")
    db.execute(_SHARED_NODES)
    for statement in _RECONCILE:
        for this, that in (("main", "other"), ("other", "main")):
            db.execute(statement.format(this=this, that=that), {"overflow": OVERFLOW})
    for table in _COPIED_TABLES:
        db.execute(f"INSERT OR IGNORE INTO main.{table} SELECT * FROM other.{table}")
    db.execute(_COPY_OUTBOX)
