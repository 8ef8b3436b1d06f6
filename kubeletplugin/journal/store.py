"""The journal's SQLite file: a bounded list of entries, each with a start and perhaps an end.

An entry that changes gets the next sequence number, so a reader needs only a cursor. An open entry is
never trimmed, so a reader that starts afresh learns everything that is true now. The file and the wire
format call an entry a "span". All methods block.
"""

import json
import secrets
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.domain import journal
from gpuyard.domain.journal import EntryKind
from gpuyard.kubeletplugin.journal.clock import ClockCorrection, ClockSetting, JournalClock
from gpuyard.kubeletplugin.storage.versioned_json import UnreadableFileError, set_aside

OpenEntries = Mapping[str, Json]
"""The data of the entries of one kind that should be open, by a key that tells them apart."""
EndTime = Callable[[EntryKind, str], float]
"""Returns when the entry with this kind and key ended."""

VERSION = 1
FILE_NAME = "journal.db"
MAX_ENDED = 20_000

_SCHEMA = (
    """CREATE TABLE about (id TEXT, node TEXT, began REAL, alive REAL,
        last INTEGER, trimmed INTEGER, complete_since REAL, run INTEGER)""",
    """CREATE TABLE spans (sequence INTEGER PRIMARY KEY, id TEXT, kind TEXT, key TEXT,
        started REAL, ended REAL, data TEXT)""",
    "CREATE INDEX open_spans ON spans (kind) WHERE ended IS NULL",
    f"PRAGMA user_version = {VERSION}",
)
# Release 0.1.0 has no such table and ignores it, so the format's version is unchanged.
_CLOCK_SCHEMA = "CREATE TABLE IF NOT EXISTS clock (boot TEXT, offset REAL, since REAL, confirmed INTEGER)"
_CORRUPTION_CODES = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")


class EndedEntry(NamedTuple):
    """An entry that has ended. Writing it replaces any other of its kind and key."""

    kind: EntryKind
    key: str
    started: float
    ended: float
    data: Json


class Fallback(NamedTuple):
    """A value in an entry's data that is used only if the entry has none under that name yet."""

    value: object


class JournalStore:
    def __init__(self, path: Path, node: str, limit: int = MAX_ENDED) -> None:
        self._path = path
        self._node = node
        self._limit = limit

    def resume(self, now: float, tolerance: float) -> tuple[float, int]:
        """Return when the journal was last written, and the number of this run of recording.

        A pause longer than `tolerance` is recorded as a gap, and starts a new run.
        """
        with self._transaction(now) as db:
            last_written = min(float(_header(db)["alive"]), now)
            if now - last_written > tolerance:
                _insert(db, EntryKind.GAP, "", last_written, now, {"reason": "the agent was not running"})
                db.execute("UPDATE about SET run = run + 1")
            db.execute("UPDATE about SET alive = ?", (now,))
            return last_written, _header(db)["run"]

    def record(
        self, wanted: Mapping[EntryKind, OpenEntries], now: float, end_time: EndTime | None = None
    ) -> bool:
        """Make `wanted` the open entries of its kinds, and return whether anything changed.

        An entry that is no longer wanted ends now, unless `end_time` says otherwise.
        """
        with self._transaction(now) as db:
            sequence_before = _header(db)["last"]
            for kind, entries in wanted.items():
                _reconcile_open_entries(db, kind, entries, now, end_time)
            db.execute("UPDATE about SET alive = ?", (now,))
            if _header(db)["last"] == sequence_before:
                return False
            self._trim(db)
            return True

    def start_clock(self, clock: JournalClock) -> None:
        """Set the clock as the previous agent had it, or store its first setting of this boot."""
        with self._transaction(clock.now()) as db:
            db.execute(_CLOCK_SCHEMA)
            header = _header(db)
            row = db.execute("SELECT * FROM clock").fetchone()
            stored = (
                ClockSetting(row["boot"], row["offset"], row["since"], bool(row["confirmed"]))
                if row
                else None
            )
            clock.resume(stored, header["alive"] if header["last"] else 0)
            _store_clock(db, clock.setting)

    def correct_clock(self, correction: ClockCorrection, now: float) -> None:
        """`now` is the time before the correction."""
        with self._transaction(now) as db:
            db.execute(_CLOCK_SCHEMA)
            _store_clock(db, correction.setting)
            if correction.moves_past:
                _correct_times(db, correction)
            elif correction.seconds:
                # No pod is billed for the time that the clock skips. The next `record` reopens its entry.
                skip_start = correction.setting.since
                skip_end = skip_start + correction.seconds
                _reconcile_open_entries(db, EntryKind.HOLD, {}, skip_start, None)
                reason = {"reason": "the node's clock was set forward"}
                _insert(db, EntryKind.GAP, "", skip_start, skip_end, reason)
                db.execute("UPDATE about SET alive = ?", (skip_end,))

    def upsert_ended(self, entries: Iterable[EndedEntry], now: float) -> None:
        with self._transaction(now) as db:
            for entry in entries:
                data = _without_unknowns(entry.data)
                query = "SELECT * FROM spans WHERE kind = ? AND key = ?"
                row = db.execute(query, (entry.kind, entry.key)).fetchone()
                if row:
                    _update(db, row, entry.ended, data)
                else:
                    _insert(db, entry.kind, entry.key, entry.started, entry.ended, data)
            self._trim(db)

    def read(self, journal_id: str, after: int, now: float) -> Json:
        """Return a page of the entries after a cursor.

        The page starts over if the cursor is another journal's, or if what follows it has been trimmed.
        """
        with self._transaction(now) as db:
            header = _header(db)
            restarted = journal_id != header["id"] or not header["trimmed"] <= after <= header["last"]
            if restarted:
                after = 0
            # Open entries from before the trimmed part all go into one page, so the next cursor is valid.
            rows = db.execute(
                """SELECT * FROM spans WHERE sequence > ?1 ORDER BY sequence
                LIMIT ?2 + (SELECT count(*) FROM spans WHERE sequence > ?1 AND sequence <= ?3)""",
                (after, journal.PAGE_SIZE, header["trimmed"]),
            ).fetchall()
            return {
                "version": journal.VERSION,
                "id": header["id"],
                "began": header["began"],
                "completeSince": header["complete_since"],
                "restarted": restarted,
                "cursor": max(after, header["trimmed"], *(row["sequence"] for row in rows)),
                "spans": list(map(_to_json, rows)),
            }

    def _trim(self, db: sqlite3.Connection) -> None:
        """Delete the oldest ended entries beyond the limit."""
        last_to_delete = db.execute(
            "SELECT sequence FROM spans WHERE ended IS NOT NULL ORDER BY sequence DESC LIMIT 1 OFFSET ?",
            (self._limit,),
        ).fetchone()
        if last_to_delete:
            old_rows = "FROM spans WHERE ended IS NOT NULL AND sequence <= ?1"
            since = f"max(complete_since, (SELECT max(ended) {old_rows}))"
            db.execute(f"UPDATE about SET trimmed = ?1, complete_since = {since}", tuple(last_to_delete))
            db.execute(f"DELETE {old_rows}", tuple(last_to_delete))

    @contextmanager
    def _transaction(self, now: float) -> Iterator[sqlite3.Connection]:
        """A corrupt file is kept under another name, and the next call creates a new one."""
        try:
            with closing(self._connect()) as db, db:
                db.execute("BEGIN IMMEDIATE")
                self._create_or_check_schema(db, now)
                yield db
        except (sqlite3.Error, UnreadableFileError, ValueError, TypeError) as error:
            # An error without SQLite's code comes from decoding the file's contents.
            code = getattr(error, "sqlite_errorname", None)
            if code and not code.startswith(_CORRUPTION_CODES):
                raise GpuyardError(f"cannot use {self._path}: {error}") from None
            kept = set_aside(self._path).name
            raise GpuyardError(f"{self._path} cannot be used: {error}; it is kept as {kept}") from None

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(0o600)  # The file names the pods of every namespace.
        db = sqlite3.connect(self._path, timeout=10, isolation_level=None)
        db.row_factory = sqlite3.Row
        return db

    def _create_or_check_schema(self, db: sqlite3.Connection, now: float) -> None:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if not version:
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute("INSERT INTO about VALUES (?1, ?2, ?3, ?3, 0, 0, ?3, 0)", (_new_id(), self._node, now))
            return
        if version != VERSION:
            raise UnreadableFileError(
                f"its format is version {version}, and this release reads version {VERSION}"
            )
        node = _header(db)["node"]
        if node != self._node:  # The file came with a disk image.
            raise UnreadableFileError(f"it is that of the node {node}")


def _reconcile_open_entries(
    db: sqlite3.Connection, kind: EntryKind, wanted: OpenEntries, now: float, end_time: EndTime | None
) -> None:
    """An entry stays open while none of its known values changes. A value that becomes known is added."""
    to_open = {key: _without_unknowns(data) for key, data in wanted.items()}
    for row in db.execute("SELECT * FROM spans WHERE kind = ? AND ended IS NULL", (kind,)).fetchall():
        key = row["key"]
        stored = json.loads(row["data"])
        data = _resolve_fallbacks(to_open[key], stored) if key in to_open else None
        if data is None or any(name in stored and stored[name] != value for name, value in data.items()):
            ended = end_time(kind, key) if end_time else now
            _update(db, row, max(ended, row["started"]), stored)
            continue
        del to_open[key]
        completed = stored | data
        if completed != stored:
            _update(db, row, None, completed)
    for key, data in to_open.items():
        _insert(db, kind, key, now, None, _resolve_fallbacks(data, {}))


def _without_unknowns(data: Json) -> Json:
    return {name: value for name, value in data.items() if value is not None}


def _resolve_fallbacks(data: Json, stored: Json) -> Json:
    return {
        name: stored.get(name, value.value) if isinstance(value, Fallback) else value
        for name, value in data.items()
    }


def _store_clock(db: sqlite3.Connection, setting: ClockSetting) -> None:
    db.execute("DELETE FROM clock")
    db.execute("INSERT INTO clock VALUES (?, ?, ?, ?)", astuple(setting))


def _correct_times(db: sqlite3.Connection, correction: ClockCorrection) -> None:
    """Each entry that moves gets a new sequence number, so that the controller reads it again."""
    query = "SELECT * FROM spans WHERE coalesce(ended, started) > ? ORDER BY sequence"
    for row in db.execute(query, (correction.setting.since,)).fetchall():
        started = correction.corrected(row["started"])
        ended = None if row["ended"] is None else correction.corrected(row["ended"])
        db.execute(
            "UPDATE spans SET sequence = ?, started = ?, ended = ? WHERE sequence = ?",
            (_next_sequence(db), started, ended, row["sequence"]),
        )
    times = [correction.corrected(_header(db)[name]) for name in ("began", "alive", "complete_since")]
    db.execute("UPDATE about SET began = ?, alive = ?, complete_since = ?", times)


def _insert(
    db: sqlite3.Connection, kind: str, key: str, started: float, ended: float | None, data: Json
) -> None:
    values = (_next_sequence(db), _new_id(), kind, key, started, ended, json.dumps(data))
    db.execute("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?)", values)


def _update(db: sqlite3.Connection, row: sqlite3.Row, ended: float | None, data: Json) -> None:
    values = (_next_sequence(db), ended, json.dumps(data), row["sequence"])
    db.execute("UPDATE spans SET sequence = ?, ended = ?, data = ? WHERE sequence = ?", values)


def _to_json(row: sqlite3.Row) -> Json:
    return {key: row[key] for key in ("id", "kind", "started", "ended")} | {"data": json.loads(row["data"])}


def _next_sequence(db: sqlite3.Connection) -> int:
    db.execute("UPDATE about SET last = last + 1")
    return int(_header(db)["last"])


def _header(db: sqlite3.Connection) -> sqlite3.Row:
    row: sqlite3.Row | None = db.execute("SELECT * FROM about").fetchone()
    if row is None:
        raise UnreadableFileError("it has no header")
    return row


def _new_id() -> str:
    return secrets.token_hex(8)
