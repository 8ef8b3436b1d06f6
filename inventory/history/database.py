"""Opens the history's database, migrates its schema, and turns its failures into readable errors."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, Engine, Executable, QueuePool, TableClause, create_engine
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.history import FILE_NAME
from gpuyard.inventory import libpq

_MIGRATION_LOCK = "SELECT pg_advisory_xact_lock(hashtext('gpuyard_version'))"


class Database:
    """SQLite or PostgreSQL. The connection is made at first use, so the server may be down at start."""

    def __init__(self, location: Path | str) -> None:
        """`location` is a folder for SQLite's file, or a PostgreSQL URL."""
        self._is_sqlite = isinstance(location, Path)
        self._name = str(location / FILE_NAME) if isinstance(location, Path) else "PostgreSQL"
        self._engine = _sqlite(location) if isinstance(location, Path) else _postgres(location)
        self._is_migrated = False
        self._migration_lock = threading.Lock()
        self._write_lock = threading.Lock()

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[Connection]:
        try:
            with self._migration_lock:
                if not self._is_migrated:
                    self._migrate()
                    self._is_migrated = True
            with self._write_lock if write else nullcontext(), self._begin(write=write) as connection:
                yield connection
        except (SQLAlchemyError, OSError) as error:
            cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
            raise GpuyardError(f"the history store ({self._name}): {libpq.reason(cause)}") from None

    @property
    def file(self) -> Path:
        assert self._is_sqlite, "Only an SQLite store has a file."
        return Path(self._name)

    def create(self) -> None:
        """Make the tables now, for a caller that opens the file itself."""
        with self.transaction(write=False):
            pass

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _begin(self, *, write: bool) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            if self._is_sqlite:
                # Left to itself, sqlite3 would begin the transaction only at the first change of a row.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            else:
                connection.exec_driver_sql(libpq.STATEMENT_DEADLINE)
            yield connection

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option(
            "script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%")
        )
        with self._begin(write=True) as connection:
            if not self._is_sqlite:  # Other clusters' controllers may be migrating the same database.
                connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
                connection.exec_driver_sql(_MIGRATION_LOCK)
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise GpuyardError(
                    f"the history store ({self._name}) is from a later release, and is left as it is: {error}"
                ) from None


def upsert(
    connection: Connection, table: TableClause, keys: Sequence[str], rows: list[dict[str, Any]]
) -> None:
    if rows:
        connection.execute(_upsert(connection.dialect.name, table, tuple(keys), tuple(rows[0])), rows)


@cache
def _upsert(dialect: str, table: TableClause, keys: tuple[str, ...], columns: tuple[str, ...]) -> Executable:
    """The statement is cached, because building it takes longer than running it."""
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    changes = {name: insert.excluded[name] for name in columns if name not in keys}
    return insert.on_conflict_do_update(index_elements=keys, set_=changes)


def _sqlite(folder: Path) -> Engine:
    def connect() -> sqlite3.Connection:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(
            folder / FILE_NAME, timeout=30, isolation_level=None, check_same_thread=False
        )
        # A power cut may undo the last transactions. It undoes their cursors too, so nothing is lost.
        for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "temp_store = MEMORY"):
            connection.execute(f"PRAGMA {pragma}")
        return connection

    return create_engine("sqlite://", creator=connect, poolclass=QueuePool)


def _postgres(url: str) -> Engine:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

    # libpq's own errors would quote the URL, or a host or port into which an unescaped password has spilled.
    try:
        given = conninfo_to_dict(url.strip())
    except psycopg.Error:
        given = {}
    has_stray_at_sign = "@" in f"{given.get('host')}{given.get('dbname')}"
    has_bad_port = bool(str(given.get("port", "")).strip("0123456789,"))
    if not given or has_stray_at_sign or has_bad_port:
        raise GpuyardError(
            "the history's database is not given as postgresql://USER:PASSWORD@HOST/NAME, with any "
            "@, / or % in the password percent-encoded"
        )
    settings: dict[str, Any] = {**libpq.DEADLINES, **given, "prepare_threshold": None}
    if (
        settings.get("sslrootcert") == "system"
        and settings.setdefault("sslmode", "verify-full") == "verify-full"
    ):
        settings["sslrootcert"] = libpq.system_authorities()
    elif not settings.get("sslrootcert"):
        settings["sslrootcert"] = libpq.default_authorities(settings.get("sslmode"))
    return create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(**settings), pool_pre_ping=True
    )
