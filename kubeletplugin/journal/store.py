"""The journal file: a bounded, sequenced record of spans. The methods block.

A span that changes gets the next sequence number, so a reader needs only a cursor. One that is still
open is never trimmed, so a reader that starts afresh learns all that is true now.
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
from gpuyard.kubeletplugin.storage import versioned_json

OpenEntries = Mapping[str, Json]
"""Those of one kind that should be open, by a key that tells them apart."""
End = Callable[[EntryKind, str], float]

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
# Release 0.1.0 has no such table and ignores it, so the format's version is the same.
_CLOCK_SCHEMA = "CREATE TABLE IF NOT EXISTS clock (boot TEXT, offset REAL, since REAL, confirmed INTEGER)"
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")


class EndedEntry(NamedTuple):
    """An ended span, which replaces any other of its kind and key."""

    kind: EntryKind
    key: str
    started: float
    ended: float
    data: Json


class Fallback(NamedTuple):
    """A value of a span's data that is used only if the span has none yet."""

    value: object


class JournalStore:
    def __init__(self, path: Path, node: str, limit: int = MAX_ENDED) -> None:
        self._path = path
        self._node = node
        self._limit = limit

    def resume(self, now: float, tolerance: float) -> tuple[float, int]:
        """When recording last went on, and this run's number. A longer pause than `tolerance` is a gap."""
        with self._transaction(now) as db:
            alive = min(float(_about(db)["alive"]), now)
            if now - alive > tolerance:
                _add(db, EntryKind.GAP, "", alive, now, {"reason": "the agent was not running"})
                db.execute("UPDATE about SET run = run + 1")
            db.execute("UPDATE about SET alive = ?", (now,))
            return alive, _about(db)["run"]

    def record(self, wanted: Mapping[EntryKind, OpenEntries], now: float, end: End | None = None) -> bool:
        """Whether anything changed. A span that is over ends now, unless `end` says otherwise."""
        with self._transaction(now) as db:
            before = _about(db)["last"]
            for kind, spans in wanted.items():
                _converge(db, kind, spans, now, end or (lambda _kind, _key: now))
            db.execute("UPDATE about SET alive = ?", (now,))
            if changed := bool(_about(db)["last"] != before):
                self._trim(db)
            return changed

    def start_clock(self, clock: JournalClock) -> None:
        """Set the clock as the last agent had it, or store its first setting of this boot."""
        with self._transaction(clock.now()) as db:
            db.execute(_CLOCK_SCHEMA)
            about, row = _about(db), db.execute("SELECT * FROM clock").fetchone()
            stored_setting = row and ClockSetting(
                row["boot"], row["offset"], row["since"], bool(row["confirmed"])
            )
            clock.resume(stored_setting, about["alive"] if about["last"] else 0)
            _store_clock(db, clock.setting)

    def correct_clock(self, correction: ClockCorrection, now: float) -> None:
        """`now` is the time before the correction."""
        with self._transaction(now) as db:
            db.execute(_CLOCK_SCHEMA)
            _store_clock(db, correction.setting)
            if correction.moves_past:
                _correct_times(db, correction)
            elif correction.seconds:
                # No pod is billed for the time that the clock skips. The next record opens its hold again.
                now, later = correction.setting.since, correction.setting.since + correction.seconds
                _converge(db, EntryKind.HOLD, {}, now, lambda _kind, _key: now)
                _add(db, EntryKind.GAP, "", now, later, {"reason": "the node's clock was set forward"})
                db.execute("UPDATE about SET alive = ?", (later,))

    def upsert_ended(self, revisions: Iterable[EndedEntry], now: float) -> None:
        with self._transaction(now) as db:
            for own in revisions:
                data = {key: value for key, value in own.data.items() if value is not None}
                if row := db.execute("SELECT * FROM spans WHERE kind = ? AND key = ?", own[:2]).fetchone():
                    _change(db, row, own.ended, data)
                else:
                    _add(db, *own[:4], data)
            self._trim(db)

    def read(self, id_: str, after: int, now: float) -> Json:
        """If the cursor means nothing here, or what follows it was trimmed, the answer starts over."""
        with self._transaction(now) as db:
            about = _about(db)
            if restarted := id_ != about["id"] or not about["trimmed"] <= after <= about["last"]:
                after = 0
            rows = db.execute(
                """SELECT * FROM spans WHERE sequence > ?1 ORDER BY sequence
                LIMIT ?2 + (SELECT count(*) FROM spans WHERE sequence > ?1 AND sequence <= ?3)""",
                (after, journal.PAGE_SIZE, about["trimmed"]),
            ).fetchall()
            return {
                "version": journal.VERSION,
                "id": about["id"],
                "began": about["began"],
                "completeSince": about["complete_since"],
                "restarted": restarted,
                "cursor": max(after, about["trimmed"], *(row["sequence"] for row in rows)),
                "spans": list(map(_sent, rows)),
            }

    def _trim(self, db: sqlite3.Connection) -> None:
        newest = db.execute(
            "SELECT sequence FROM spans WHERE ended IS NOT NULL ORDER BY sequence DESC LIMIT 1 OFFSET ?",
            (self._limit,),
        ).fetchone()
        if newest:
            old = "FROM spans WHERE ended IS NOT NULL AND sequence <= ?1"
            since = f"max(complete_since, (SELECT max(ended) {old}))"
            db.execute(f"UPDATE about SET trimmed = ?1, complete_since = {since}", tuple(newest))
            db.execute(f"DELETE {old}", tuple(newest))

    @contextmanager
    def _transaction(self, now: float) -> Iterator[sqlite3.Connection]:
        """A file that cannot be used is set aside, and the next call begins a new one."""
        try:
            with closing(self._connect()) as db, db:
                db.execute("BEGIN IMMEDIATE")
                self._check(db, now)
                yield db
        except (sqlite3.Error, versioned_json.UnreadableFileError, ValueError, TypeError) as error:
            if not getattr(error, "sqlite_errorname", _DAMAGE[0]).startswith(_DAMAGE):
                raise GpuyardError(f"cannot use {self._path}: {error}") from None
            kept = versioned_json.set_aside(self._path).name
            raise GpuyardError(f"{self._path} cannot be used: {error}; it is kept as {kept}") from None

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(0o600)  # It names every tenant's pods.
        db = sqlite3.connect(self._path, timeout=10, isolation_level=None)
        db.row_factory = sqlite3.Row
        return db

    def _check(self, db: sqlite3.Connection, now: float) -> None:
        if not (version := db.execute("PRAGMA user_version").fetchone()[0]):
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute("INSERT INTO about VALUES (?1, ?2, ?3, ?3, 0, 0, ?3, 0)", (_new_id(), self._node, now))
        elif version != VERSION:
            raise versioned_json.UnreadableFileError(
                f"its format is version {version}, and this release reads version {VERSION}"
            )
        elif (node := _about(db)["node"]) != self._node:  # It came with a disk image.
            raise versioned_json.UnreadableFileError(f"it is that of the node {node}")


def _converge(db: sqlite3.Connection, kind: EntryKind, wanted: OpenEntries, now: float, end: End) -> None:
    """A span goes on while no known value differs. A value that becomes known is filled in."""
    missing = {key: {k: v for k, v in data.items() if v is not None} for key, data in wanted.items()}
    for row in db.execute("SELECT * FROM spans WHERE kind = ? AND ended IS NULL", (kind,)).fetchall():
        before, data = json.loads(row["data"]), missing.get(row["key"])
        data = data and _resolved(data, before)
        if data is None or before | data != data | before:
            _change(db, row, max(end(kind, row["key"]), row["started"]), before)
            continue
        del missing[row["key"]]
        if before | data != before:
            _change(db, row, None, before | data)
    for key, data in missing.items():
        _add(db, kind, key, now, None, _resolved(data, {}))


def _resolved(data: Json, before: Json) -> Json:
    return {
        key: before.get(key, value.value) if isinstance(value, Fallback) else value
        for key, value in data.items()
    }


def _store_clock(db: sqlite3.Connection, setting: ClockSetting) -> None:
    db.execute("DELETE FROM clock")
    db.execute("INSERT INTO clock VALUES (?, ?, ?, ?)", astuple(setting))


def _correct_times(db: sqlite3.Connection, correction: ClockCorrection) -> None:
    """Each span that moves gets a new sequence number, so that the controller reads it again."""
    query = "SELECT * FROM spans WHERE coalesce(ended, started) > ? ORDER BY sequence"
    for row in db.execute(query, (correction.setting.since,)).fetchall():
        started, ended = correction.corrected(row["started"]), row["ended"]
        values = _next(db), started, ended and correction.corrected(ended), row["sequence"]
        db.execute("UPDATE spans SET sequence = ?, started = ?, ended = ? WHERE sequence = ?", values)
    times = [correction.corrected(_about(db)[name]) for name in ("began", "alive", "complete_since")]
    db.execute("UPDATE about SET began = ?, alive = ?, complete_since = ?", times)


def _add(
    db: sqlite3.Connection, kind: str, key: str, started: float, ended: float | None, data: Json
) -> None:
    values = _next(db), _new_id(), kind, key, started, ended, json.dumps(data)
    db.execute("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?)", values)


def _change(db: sqlite3.Connection, row: sqlite3.Row, ended: float | None, data: Json) -> None:
    values = _next(db), ended, json.dumps(data), row["sequence"]
    db.execute("UPDATE spans SET sequence = ?, ended = ?, data = ? WHERE sequence = ?", values)


def _sent(row: sqlite3.Row) -> Json:
    return {key: row[key] for key in ("id", "kind", "started", "ended")} | {"data": json.loads(row["data"])}


def _next(db: sqlite3.Connection) -> int:
    db.execute("UPDATE about SET last = last + 1")
    return int(_about(db)["last"])


def _about(db: sqlite3.Connection) -> sqlite3.Row:
    row: sqlite3.Row | None = db.execute("SELECT * FROM about").fetchone()
    if row is None:
        raise versioned_json.UnreadableFileError("it has no header")
    return row


def _new_id() -> str:
    return secrets.token_hex(8)
