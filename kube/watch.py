"""Tells when a collection may have changed."""

import asyncio
import time
from collections.abc import AsyncGenerator
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client, Query
from gpuyard.kube.errors import ApiError

RESOURCE_VERSION_EXPIRED = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)
"""The server no longer has our place, or after a restore not yet: anything may have happened."""

_MIN_SECONDS_BETWEEN_WATCHES = 0.5


def watch_seconds(timeout: float) -> int:
    """When the server is asked to end each watch. We wait one timeout more."""
    return max(1, round(timeout * 3))


class Watch:
    def __init__(self, client: Client, path: str, query: Query) -> None:
        self._client = client
        self._path = path
        self._query = query
        self._version: str | None = None
        self._events: AsyncGenerator[Json | None] | None = None
        self._opened = 0.0
        self._seconds = watch_seconds(client.timeout)
        self.longest_wait = self._seconds + client.timeout
        self.latest: Json | None = None
        """For a query that selects one object: that object, if it exists."""
        self.changed: Json | None = None
        """The object of the last event, if that was a change to it and nothing was missed before."""

    async def advance(self) -> bool:
        """Wait, for a bounded time, for the next sign of life; True if the collection may have changed.

        After an ApiError, call again: the watch resumes where it was.
        """
        self.changed = None
        if self._version is None:
            listing = await self._client.get(self._path, {**self._query, "limit": 1})
            self._version = listing["metadata"]["resourceVersion"]
            self.latest = next(iter(listing["items"]), None)
            return True
        try:
            return await self._next_event(self._version)
        except ApiError as error:
            await self.close()
            if error.status not in RESOURCE_VERSION_EXPIRED:
                raise
            self.forget()
            return False

    def forget(self) -> None:
        """The next `advance` lists again."""
        self._version = None

    async def close(self) -> None:
        events, self._events = self._events, None
        if events:
            await events.aclose()

    async def _next_event(self, version: str) -> bool:
        self._events = self._events or await self._open(version)
        try:
            event = await anext(self._events)
        except StopAsyncIteration:
            self._events = None
            return False
        if event is None:
            return False
        if event.get("type") not in ("ADDED", "MODIFIED", "DELETED", "BOOKMARK"):
            status = event["object"]
            raise ApiError(status.get("code"), f"the watch of {self._path} failed: {status.get('message')}")
        self._version = event["object"]["metadata"]["resourceVersion"]
        if event["type"] == "BOOKMARK":
            return False
        self.latest = None if event["type"] == "DELETED" else event["object"]
        self.changed = self.latest
        return True

    async def _open(self, version: str) -> AsyncGenerator[Json | None]:
        await asyncio.sleep(self._opened + _MIN_SECONDS_BETWEEN_WATCHES - time.monotonic())
        self._opened = time.monotonic()
        query: Query = {"watch": 1, "resourceVersion": version, "allowWatchBookmarks": 1}
        query = {**self._query, **query, "timeoutSeconds": self._seconds}
        return self._client.watch(self._path, query, self.longest_wait)
