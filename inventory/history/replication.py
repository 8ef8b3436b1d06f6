"""Keeps a copy of an SQLite store current: a snapshot first, and then the rows that have changed since.

A snapshot for each change would cost gigabytes a second on a large fleet. The functions block.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from gpuyard.api.errors import GpuyardError

Changes = dict[str, dict[str, list[Any]]]
"""By table, the `rowids` that have changed, and the `rows` that those now have, each after its rowid."""

MAX_CHANGES = 20_000

_LOG = "changed_rows"
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class DatabaseCorrupt(GpuyardError):
    pass


@contextmanager
def open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a file that exists. A transaction that the caller begins is committed at the end."""
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None)) as db, db:
            db.execute("PRAGMA temp_store = MEMORY")
            yield db
    except sqlite3.Error as error:
        is_damage = getattr(error, "sqlite_errorname", "").startswith(_DAMAGE)
        raise (DatabaseCorrupt if is_damage else GpuyardError)(f"cannot use {path}: {error}") from None


def snapshot(store: Path, copy: Path) -> None:
    """Write a consistent copy of a store that may be in use."""
    copy.touch(0o600)
    with open_database(store) as source, open_database(copy) as target:
        source.backup(target)
    stop_logging(copy)


def check(store: Path) -> None:
    with open_database(store) as db:
        if (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise DatabaseCorrupt(f"cannot use {store}: {finding}")


def start_logging(store: Path) -> None:
    """From now on, each transaction notes which rows it changes."""
    stop_logging(store)
    with open_database(store) as db:
        db.execute("BEGIN IMMEDIATE")
        db.execute(
            f"CREATE TABLE {_LOG} (position INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, row INTEGER)"
        )
        for table in _tables(db):
            for event, row in (("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")):
                note = f"INSERT INTO {_LOG} (name, row) VALUES ('{table}', {row}.rowid)"
                db.execute(
                    f"CREATE TRIGGER {_LOG}_{table}_{event} AFTER {event} ON {table} BEGIN {note}; END"
                )


def stop_logging(store: Path) -> None:
    with open_database(store) as db:
        db.execute("BEGIN IMMEDIATE")
        triggers = f"SELECT name FROM sqlite_master WHERE type = 'trigger' AND name GLOB '{_LOG}_*'"
        for (name,) in db.execute(triggers).fetchall():
            db.execute(f"DROP TRIGGER {name}")
        db.execute(f"DROP TABLE IF EXISTS {_LOG}")


def read_changes(store: Path) -> tuple[Changes, int] | None:
    """All logged changes and the position of the last, or None if a snapshot would be cheaper.

    They are never split, since a copy with a journal's cursor and without its spans would lose those.
    """
    with open_database(store) as db:
        db.execute("BEGIN")
        count, position = db.execute(f"SELECT count(*), max(position) FROM {_LOG}").fetchone()
        if count > MAX_CHANGES:
            return None
        changes, rowids = Changes(), f"SELECT DISTINCT row FROM {_LOG} WHERE name = ?"
        for (table,) in db.execute(f"SELECT DISTINCT name FROM {_LOG}").fetchall():
            rows = db.execute(f"SELECT rowid, * FROM {table} WHERE rowid IN ({rowids})", (table,)).fetchall()
            changes[table] = {"rowids": db.execute(rowids, (table,)).fetchall(), "rows": rows}
        return changes, position or 0


def forget_changes(store: Path, position: int) -> None:
    with open_database(store) as db:
        db.execute(f"DELETE FROM {_LOG} WHERE position <= ?", (position,))


def apply_changes(copy: Path, changes: Changes) -> None:
    """Applying the same changes twice does no harm."""
    with open_database(copy) as db:
        db.execute("BEGIN IMMEDIATE")
        if unknown := changes.keys() - _tables(db):
            raise GpuyardError(f"{copy} has no table {min(unknown)!r:.80}")
        for table, changed in changes.items():
            columns = ["rowid", *(f'"{column[1]}"' for column in db.execute(f"PRAGMA table_info({table})"))]
            db.executemany(f"DELETE FROM {table} WHERE rowid = ?", changed["rowids"])
            insert = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
            db.executemany(insert, changed["rows"])


def _tables(db: sqlite3.Connection) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'gpuyard_*'"
    return [name for (name,) in db.execute(query)]
