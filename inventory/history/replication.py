"""Keeps a copy of an SQLite database current: a snapshot first, and then the rows that have changed since.

A snapshot for each change would cost gigabytes a second on a large fleet. The functions block.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from gpuyard.api.errors import GpuyardError

Changes = dict[str, dict[str, list[Any]]]
"""By table: the `rowids` that have changed, and the `rows` that now exist for them, each led by its rowid."""

MAX_CHANGES = 20_000

_CHANGE_LOG = "changed_rows"
_CORRUPTION_CODES = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class DatabaseCorrupt(GpuyardError):
    """The file is damaged, so trying again is no use."""


@contextmanager
def open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a file that exists. A transaction that the caller begins is committed at the end."""
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None)) as db, db:
            db.execute("PRAGMA temp_store = MEMORY")
            yield db
    except sqlite3.Error as error:
        is_corrupt = getattr(error, "sqlite_errorname", "").startswith(_CORRUPTION_CODES)
        error_type = DatabaseCorrupt if is_corrupt else GpuyardError
        raise error_type(f"cannot use {path}: {error}") from None


def snapshot(store: Path, copy: Path) -> None:
    """Write a consistent copy of a database that may be in use."""
    copy.touch(0o600)
    with open_database(store) as source, open_database(copy) as target:
        source.backup(target)
    stop_logging(copy)


def check(store: Path) -> None:
    """Raise DatabaseCorrupt unless the file passes SQLite's integrity check."""
    with open_database(store) as db:
        finding = db.execute("PRAGMA quick_check(1)").fetchone()[0]
        if finding != "ok":
            raise DatabaseCorrupt(f"cannot use {store}: {finding}")


def start_logging(store: Path) -> None:
    """Add triggers that note, in a change log, which rows each transaction changes."""
    stop_logging(store)
    with open_database(store) as db:
        db.execute("BEGIN IMMEDIATE")
        db.execute(
            f"CREATE TABLE {_CHANGE_LOG} (position INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, row INTEGER)"
        )
        for table in _tables(db):
            for event, row in (("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")):
                note = f"INSERT INTO {_CHANGE_LOG} (name, row) VALUES ('{table}', {row}.rowid)"
                db.execute(
                    f"CREATE TRIGGER {_CHANGE_LOG}_{table}_{event} AFTER {event} ON {table} BEGIN {note}; END"
                )


def stop_logging(store: Path) -> None:
    with open_database(store) as db:
        db.execute("BEGIN IMMEDIATE")
        triggers = f"SELECT name FROM sqlite_master WHERE type = 'trigger' AND name GLOB '{_CHANGE_LOG}_*'"
        for (name,) in db.execute(triggers).fetchall():
            db.execute(f"DROP TRIGGER {name}")
        db.execute(f"DROP TABLE IF EXISTS {_CHANGE_LOG}")


def read_changes(store: Path) -> tuple[Changes, int] | None:
    """Return all logged changes and the position of the last, or None if a snapshot would be cheaper.

    The changes are never split: a copy that had a journal's cursor without its entries would lose those.
    """
    with open_database(store) as db:
        db.execute("BEGIN")
        count, position = db.execute(f"SELECT count(*), max(position) FROM {_CHANGE_LOG}").fetchone()
        if count > MAX_CHANGES:
            return None
        changes: Changes = {}
        rowids = f"SELECT DISTINCT row FROM {_CHANGE_LOG} WHERE name = ?"
        for (table,) in db.execute(f"SELECT DISTINCT name FROM {_CHANGE_LOG}").fetchall():
            rows = db.execute(f"SELECT rowid, * FROM {table} WHERE rowid IN ({rowids})", (table,)).fetchall()
            changes[table] = {"rowids": db.execute(rowids, (table,)).fetchall(), "rows": rows}
        return changes, position or 0


def forget_changes(store: Path, position: int) -> None:
    with open_database(store) as db:
        db.execute(f"DELETE FROM {_CHANGE_LOG} WHERE position <= ?", (position,))


def apply_changes(copy: Path, changes: Changes) -> None:
    """Apply the changes in one transaction. Applying them twice does no harm."""
    with open_database(copy) as db:
        db.execute("BEGIN IMMEDIATE")
        unknown = changes.keys() - _tables(db)
        if unknown:
            raise GpuyardError(f"{copy} has no table {min(unknown)!r:.80}")
        for table, changed in changes.items():
            columns = ["rowid", *(f'"{column[1]}"' for column in db.execute(f"PRAGMA table_info({table})"))]
            db.executemany(f"DELETE FROM {table} WHERE rowid = ?", changed["rowids"])
            insert = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
            db.executemany(insert, changed["rows"])


def _tables(db: sqlite3.Connection) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'gpuyard_*'"
    return [name for (name,) in db.execute(query)]
