"""Lists one collection and then watches it, to keep stores current. The agent and the controller use it."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, Generic

from gpuyard.kube.client import Client, Query
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import ObjectT
from gpuyard.kube.store import Store

RESOURCE_VERSION_EXPIRED = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)
"""The server no longer has the version that we asked for or, after a restore of etcd, not yet."""

_PAGE_SIZE = 250
# A page of ResourceSlices is many megabytes, so it gets this many of the client's timeouts.
_TIMEOUTS_FOR_A_PAGE = 5
_MIN_SECONDS_BETWEEN_WATCHES = 0.5


def watch_seconds(timeout: float) -> int:
    """Return when the server is asked to end each watch. Watches are short so that a dead one is noticed."""
    return max(1, round(timeout * 3))


class Informer(Generic[ObjectT]):
    """The owner runs `loop`, which retries failures and shows them in the probes like any control loop."""

    def __init__(
        self,
        name: str,
        client: Client,
        kind: Kind[ObjectT],
        *stores: Store[ObjectT, Any],
        namespace: str | None = None,
        labels: str = "",
        fields: str = "",
        recheck_seconds: float | None = None,
        parse_json: Callable[[bytes], Any] = json.loads,
    ) -> None:
        """`labels` and `fields` are selectors.

        A kind that the cluster does not serve is no error: its stores are synced and empty. The informer
        asks again after `recheck_seconds`, or when `loop` is triggered.
        """
        self.kind = kind
        self.served: bool | None = None
        """Whether the cluster serves the kind. It is None until the server has answered."""
        self.error: ApiError | None = None
        """The failure that is being retried, if there is one."""
        self._client = client
        self._stores = stores
        self._path = kind.path(namespace)
        selectors = {"labelSelector": labels, "fieldSelector": fields}
        self._selectors = {parameter: value for parameter, value in selectors.items() if value}
        self._parse_json = parse_json
        self._resource_version: str | None = None
        self._watch_opened = float("-inf")
        self._watch_seconds = watch_seconds(client.timeout)
        self._recheck_seconds = recheck_seconds or self._watch_seconds + client.timeout
        self._page_seconds = client.timeout * _TIMEOUTS_FOR_A_PAGE
        longest_wait = max(self._page_seconds, self._watch_seconds + client.timeout)
        self.loop = ControlLoop(name, self._step, interval=0, longest_wait=longest_wait)

    async def _step(self) -> None:
        try:
            if self._resource_version is None:
                await self._list()
            else:
                await self._watch(self._resource_version)
        except ApiError as error:
            self.error = error
            if error.status in RESOURCE_VERSION_EXPIRED and self._resource_version is not None:
                self._resource_version = None
            elif await self._means_not_served(error):
                self._record_not_served()
            else:
                raise
        self.error = None

    async def _means_not_served(self, error: ApiError) -> bool:
        if error.status == HTTPStatus.NOT_FOUND and self.served is False:
            return True
        # The server checks the caller's rights before it looks whether it has the kind, so 403 may mean 404.
        # Discovery must agree before the stores are emptied, or readers would take every object for deleted.
        if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            return False
        return not await self._client.serves(self.kind.api_version, self.kind.plural)

    def _record_not_served(self) -> None:
        self._resource_version = None
        self.loop.requeue_after(self._recheck_seconds)
        if self.served is not False:
            self.served = False
            for store in self._stores:
                store.begin_listing()
                store.finish_listing(0)

    async def _list(self) -> None:
        for store in self._stores:
            store.begin_listing()
        query: Query = {**self._selectors, "limit": _PAGE_SIZE}
        async for page in self._client.list_pages(self._path, query, self._page_seconds, self._parse_json):
            for store in self._stores:
                store.add_page(page["items"])
            version = page["metadata"]["resourceVersion"]
            self.loop.report_progress()
        self.served = True
        self._resource_version = version
        for store in self._stores:
            store.finish_listing(int(version))

    async def _watch(self, version: str) -> None:
        """Apply events until the server ends the watch."""
        await asyncio.sleep(self._watch_opened + _MIN_SECONDS_BETWEEN_WATCHES - time.monotonic())
        self._watch_opened = time.monotonic()
        query: Query = {
            **self._selectors,
            "watch": 1,
            "resourceVersion": version,
            "allowWatchBookmarks": 1,
            "timeoutSeconds": self._watch_seconds,
        }
        deadline = self._watch_seconds + self._client.timeout
        async with aclosing(self._client.watch(self._path, query, deadline, self._parse_json)) as events:
            async for event in events:
                if event is None:
                    self.error = None
                    self.loop.report_success()
                    continue
                item = event["object"]
                if event.get("type") not in ("ADDED", "MODIFIED", "DELETED", "BOOKMARK"):
                    raise ApiError(
                        item.get("code"), f"the watch of {self._path} failed: {item.get('message')}"
                    )
                self._resource_version = item["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    for store in self._stores:
                        store.apply_event(item, deleted=event["type"] == "DELETED")
                # A burst of buffered events would otherwise hold up every other task.
                await asyncio.sleep(0)
