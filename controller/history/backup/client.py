"""Moves the history between the controller's SQLite file and a backup pod."""

import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp

from gpuyard.api.history import FILE_NAME
from gpuyard.inventory.history import replication
from gpuyard.inventory.history.backup_server import receive
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.merge import merge
from gpuyard.kube.errors import error_from_response, translate_errors
from gpuyard.runtime.threads import call_in_daemon_thread

_CONNECT_SECONDS = 5
_CHANGES_SECONDS = 30
_WHOLE_FILE_SECONDS = 1800
_SCRATCH_PREFIX = "transfer-"


class BackupClient:
    def __init__(self, database: Database, token: str) -> None:
        self._is_logging = False
        self._database = database
        self._headers = {"Authorization": f"Bearer {token}"}

    async def restore(self, url: str, began: float = 0) -> None:
        """Add the pod's copy, if it has one, to the database. The copy covers no time before `began`."""
        with self._scratch() as file:
            async with self._request("GET", url, _WHOLE_FILE_SECONDS) as response:
                if response.status == HTTPStatus.NO_CONTENT:
                    return
                await receive(response.content, file)
            await self.stop_logging()
            await call_in_daemon_thread(merge, self._database, file.parent, began)

    async def save_all(self, url: str) -> None:
        """Replace the copy, which must have been restored first, and log the changes from then on."""
        await self.stop_logging()
        await call_in_daemon_thread(replication.start_logging, self._database.file)
        with self._scratch() as file:
            await call_in_daemon_thread(replication.snapshot, self._database.file, file)
            with file.open("rb") as content:
                async with self._request("PUT", url, _WHOLE_FILE_SECONDS, data=content):
                    self._is_logging = True

    async def save_changes(self, url: str) -> bool:
        """Bring the copy of the last `save_all` up to date. Return False if that takes another `save_all`."""
        if not self._is_logging:
            return False
        logged = await call_in_daemon_thread(replication.read_changes, self._database.file)
        if logged is None:
            return False
        changes, last_change = logged
        if changes:
            async with self._request("PATCH", url, _CHANGES_SECONDS, json=changes):
                await call_in_daemon_thread(replication.forget_changes, self._database.file, last_change)
        return True

    async def delete(self, url: str) -> None:
        async with self._request("DELETE", url, _CHANGES_SECONDS):
            pass

    async def stop_logging(self) -> None:
        """Stop logging changes, since the log would grow without bound while no copy takes them."""
        self._is_logging = False
        await call_in_daemon_thread(self._database.create)
        await call_in_daemon_thread(replication.stop_logging, self._database.file)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Yield a temporary path beside the database. What a killed transfer left there is removed first."""
        folder = self._database.file.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for stale in folder.glob(f"{_SCRATCH_PREFIX}*"):
            shutil.rmtree(stale, ignore_errors=True)
        with TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=folder, ignore_cleanup_errors=True) as name:
            yield Path(name, FILE_NAME)

    @asynccontextmanager
    async def _request(
        self, verb: str, url: str, seconds: float, **body: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        description = f"{verb} {url}"
        with translate_errors(description, seconds, "the backup pod"):
            async with aiohttp.request(
                verb, url, headers=self._headers, timeout=timeout, allow_redirects=False, **body
            ) as response:
                if response.status not in (HTTPStatus.OK, HTTPStatus.NO_CONTENT):
                    raise await error_from_response(description, response)
                yield response
