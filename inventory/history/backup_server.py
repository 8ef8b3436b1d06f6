"""The backup pod's server. It keeps a copy of the history's SQLite file for one controller."""

import asyncio
import hashlib
import hmac
import logging
import os
import shutil
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from tempfile import mkdtemp

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.inventory.history import replication
from gpuyard.runtime.threads import call_in_daemon_thread

log = logging.getLogger(__name__)

_MAX_CHANGES_BYTES = 256 * 2**20
_CHUNK_BYTES = 2**20
_SCRATCH_PREFIX = "scratch-"


def digest(token: str) -> str:
    """The pod's arguments have this and not the token, since more people may read pods than the history."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


async def receive(stream: StreamReader, path: Path) -> None:
    """Write the stream to a file, and sync the file to disk."""
    with path.open("wb") as file:
        async for chunk in stream.iter_chunked(_CHUNK_BYTES):
            await asyncio.to_thread(file.write, chunk)
        file.flush()
        await call_in_daemon_thread(os.fsync, file.fileno())


class BackupServer:
    def __init__(self, folder: Path, token_digest: str) -> None:
        """This raises if the folder cannot be written, so that the pod never becomes ready."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for stale in folder.glob(f"{_SCRATCH_PREFIX}*"):
            shutil.rmtree(stale, ignore_errors=True)
        self._scratch = Path(mkdtemp(prefix=_SCRATCH_PREFIX, dir=folder)) / history.FILE_NAME
        self._file = folder / history.FILE_NAME
        self._token_digest = token_digest
        self._one_at_a_time = asyncio.Lock()
        self.app = web.Application(
            middlewares=[self._authorize_and_serialize], client_max_size=_MAX_CHANGES_BYTES
        )
        handlers = {"GET": self._send, "PUT": self._replace, "PATCH": self._change, "DELETE": self._delete}
        self.app.add_routes(web.route(verb, history.BACKUP_PATH, handle) for verb, handle in handlers.items())

    @web.middleware
    async def _authorize_and_serialize(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not hmac.compare_digest(digest(token).encode(), self._token_digest.encode()):
            raise web.HTTPUnauthorized(text="the controller's token is needed")
        async with self._one_at_a_time:
            try:
                return await handler(request)
            except (GpuyardError, OSError) as error:
                return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=str(error))
            finally:
                _remove(self._scratch)

    async def _send(self, request: web.Request) -> web.StreamResponse:
        if not await call_in_daemon_thread(self._take_snapshot):
            return web.Response(status=HTTPStatus.NO_CONTENT)
        response = web.StreamResponse()
        response.content_length = self._scratch.stat().st_size
        await response.prepare(request)
        with self._scratch.open("rb") as file:
            while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                await response.write(chunk)
        return response

    async def _replace(self, request: web.Request) -> web.Response:
        await receive(request.content, self._scratch)
        await call_in_daemon_thread(self._install)
        return web.Response(status=HTTPStatus.NO_CONTENT)

    async def _change(self, request: web.Request) -> web.Response:
        await call_in_daemon_thread(replication.apply_changes, self._file, await request.json())
        return web.Response(status=HTTPStatus.NO_CONTENT)

    async def _delete(self, _: web.Request) -> web.Response:
        await call_in_daemon_thread(_remove, self._file)
        return web.Response(status=HTTPStatus.NO_CONTENT)

    def _take_snapshot(self) -> bool:
        """Return whether there is a backup. A damaged one is set aside, to make room for the next."""
        if not self._file.exists():
            return False
        try:
            replication.snapshot(self._file, self._scratch)
            replication.check(self._scratch)
        except replication.DatabaseCorrupt as error:
            kept = self._file.rename(f"{self._file}.unreadable-{int(time.time())}")
            log.error("the backup is damaged, and is kept as %s: %s", kept.name, error)
            return False
        return True

    def _install(self) -> None:
        # The old file's write-ahead log is removed first, or SQLite would apply it to the new file.
        with suppress(GpuyardError), replication.open_database(self._file) as db:
            db.execute("PRAGMA wal_checkpoint")
        _remove(self._file, ("-wal", "-shm"))
        self._scratch.replace(self._file)
        folder = os.open(self._file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _remove(store: Path, suffixes: tuple[str, ...] = ("", "-wal", "-shm")) -> None:
    for suffix in suffixes:
        Path(f"{store}{suffix}").unlink(missing_ok=True)
