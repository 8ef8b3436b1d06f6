"""Inserts each serial as a row in PostgreSQL. Unless it creates the table, it needs only INSERT."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import sql

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.export_destinations import Postgres
from gpuyard.inventory import libpq
from gpuyard.inventory.serial_records import FIELDS, SerialBatch

_MAX_TEXT = 255
_LOCK_TIMEOUT_SECONDS = 30
_UNIQUE_COLUMNS = "cluster, node, machine, source, chassis, gpu, read_time"
_CREATE_TABLE = f"""CREATE TABLE IF NOT EXISTS {{table}} (
    id BIGSERIAL PRIMARY KEY,
    {"".join(f"{name} VARCHAR({_MAX_TEXT}) NOT NULL, " for name in FIELDS[:-1])}
    read_time TIMESTAMP WITH TIME ZONE NOT NULL,
    created_at TIMESTAMP WITH TIME ZONE NOT NULL DEFAULT NOW(),
    UNIQUE ({_UNIQUE_COLUMNS}))"""
_INDEXED_COLUMNS = ("cluster", "node", "read_time", "created_at")
# ON CONFLICT names no columns, because naming them would need the right to read them.
_INSERT = f"""INSERT INTO {{table}} ({_UNIQUE_COLUMNS}, created_at)
    SELECT *, NOW() FROM unnest({"%s::text[], " * 6}%s::timestamptz[]) ON CONFLICT DO NOTHING"""


class PostgresSink:
    """The sink connects at once, so that bad settings show before there is anything to send."""

    max_batches = 500

    def __init__(self, settings: Postgres) -> None:
        self._settings = settings
        self._table_name = settings.table.lower()  # PostgreSQL reads an unquoted name in lower case.
        self._lock = threading.Lock()
        self._connection: psycopg.Connection[Any] | None = None
        with self._transaction() as connection:
            if settings.auto_migrate:
                self._migrate(connection)

    def send(self, batches: Sequence[SerialBatch]) -> None:
        records = [record for batch in batches for record in batch.records()]
        # Values are cut to fit, because one that the table refuses would block every record behind it.
        columns = [[record[name].replace("\0", "")[:_MAX_TEXT] for record in records] for name in FIELDS]
        with self._transaction() as connection:
            connection.execute(sql.SQL(_INSERT).format(table=sql.Identifier(self._table_name)), columns)

    def close(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            connection.close()

    def _migrate(self, connection: psycopg.Connection[Any]) -> None:
        table = sql.Identifier(self._table_name)
        connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [self._table_name])
        connection.execute(sql.SQL(_CREATE_TABLE).format(table=table))
        for column in _INDEXED_COLUMNS:
            index = sql.Identifier(f"idx_{self._table_name}_{column}")
            statement = sql.SQL("CREATE INDEX IF NOT EXISTS {} ON {} ({})")
            connection.execute(statement.format(index, table, sql.Identifier(column)))

    @contextmanager
    def _transaction(self) -> Iterator[psycopg.Connection[Any]]:
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            raise GpuyardError(
                f"PostgreSQL: earlier batches have held the connection for {_LOCK_TIMEOUT_SECONDS} s"
            )
        try:
            connection = self._connection = self._live_connection() or self._connect()
            with connection.transaction():
                connection.execute(libpq.STATEMENT_DEADLINE)
                yield connection
        except (psycopg.Error, UnicodeError) as error:
            self.close()
            raise GpuyardError(f"PostgreSQL: {libpq.reason(error)}") from None
        finally:
            self._lock.release()

    def _live_connection(self) -> psycopg.Connection[Any] | None:
        """Return the connection if it still works. Hours may pass between batches, so it often does not."""
        try:
            if self._connection:
                self._connection.execute("SELECT 1")
        except psycopg.OperationalError:
            self.close()
        return self._connection

    def _connect(self) -> psycopg.Connection[Any]:
        settings = self._settings
        authorities = libpq.default_authorities(settings.ssl_mode)
        # libpq takes a CA only as a file, and the container's root filesystem is read-only.
        with os.fdopen(os.memfd_create("authority"), "w") as file:
            print(settings.authority or "", file=file, flush=True)
            return psycopg.connect(
                host=settings.host,
                port=settings.port,
                user=settings.user,
                password=settings.password,
                dbname=settings.database,
                sslmode=settings.ssl_mode,
                sslrootcert=f"/proc/self/fd/{file.fileno()}" if settings.authority else authorities,
                autocommit=True,
                prepare_threshold=None,
                **libpq.DEADLINES,
            )
