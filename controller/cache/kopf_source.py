"""Fills the stores of our own low-volume custom resources from kopf's event handlers.

A handler is told neither when a listing is complete, nor of an object that was deleted while kopf's watch
was down. So whenever kopf lists a kind, we list it too, and that listing replaces the stores' contents.
"""

import asyncio
import logging
import time
from http import HTTPStatus
from typing import Any

from gpuyard.controller.cache.kopf_operator import KopfOperator, KopfRequest
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.informer import RESOURCE_VERSION_EXPIRED, watch_seconds
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import GenericObject
from gpuyard.kube.store import Store

log = logging.getLogger(__name__)

_PAGE_SIZE = 250
_POLL_SECONDS = 2
_RESTART_SECONDS = 1
# The server ends each watch after three timeouts, so a kopf that is alive makes a request within this many.
_TIMEOUTS_BETWEEN_REQUESTS = 6


class CustomResourceFeed:
    """Keeps the stores of one kind current, as an informer does for other kinds."""

    def __init__(self, client: Client, kind: Kind[GenericObject], stores: list[Store[Any, Any]]) -> None:
        self.kind = kind
        self.served: bool | None = None
        """Whether the cluster serves the kind. It is None until the server has answered."""
        self.error: ApiError | None = None
        """The failure of our own listing, while that is being retried."""
        self.watch_error: ApiError | None = None
        """The failure of kopf's last request for this kind."""
        self.is_watched = False
        """Whether the running kopf has found the kind. Until then, the kind is polled."""
        self.last_request = time.monotonic()
        self.loop = ControlLoop(f"listing of {kind.plural}", self._list, None, client.timeout)
        self._client = client
        self._stores = stores
        self._listed_version = 0
        self._event_versions: dict[str, int] = {}
        """The newest version that an event has brought for each name, since the last listing."""
        self._events_during_listing: list[tuple[GenericObject, bool]] | None = None

    def apply_event(self, item: GenericObject, *, deleted: bool) -> None:
        if self._events_during_listing is not None:
            self._events_during_listing.append((item, deleted))
            return
        name = item["metadata"]["name"]
        version = int(item["metadata"]["resourceVersion"])
        # kopf has a queue for each UID, so an object's deletion may arrive after its namesake's creation.
        if version > self._event_versions.get(name, self._listed_version):
            self._event_versions[name] = version
            for store in self._stores:
                store.apply_event(item, deleted=deleted)

    async def _list(self) -> None:
        events = self._events_during_listing = []
        try:
            await self._replace_contents()
        except ApiError as error:
            self.error = error
            raise
        finally:
            self._events_during_listing = None
            for item, deleted in events:
                self.apply_event(item, deleted=deleted)
        self.error = None
        if not self.served:
            self.loop.requeue_after(watch_seconds(self._client.timeout))
        elif not self.is_watched:
            self.loop.requeue_after(_POLL_SECONDS)

    async def _replace_contents(self) -> None:
        for store in self._stores:
            store.begin_listing()
        version = 0
        served = True
        try:
            pages = self._client.list_pages(self.kind.path(), {"limit": _PAGE_SIZE}, self._client.timeout)
            async for page in pages:
                version = int(page["metadata"]["resourceVersion"])
                for store in self._stores:
                    store.add_page(page["items"])
                self.loop.report_progress()
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            if self.served is False:
                return
            if await self._client.serves(self.kind.api_version, self.kind.plural):
                raise
            served = False
        if not self.served:
            self.last_request = time.monotonic()
        self.served = served
        self._listed_version = version
        self._event_versions = {}
        for store in self._stores:
            store.finish_listing(version)


class KopfSource:
    """Runs kopf for the kinds that the cluster serves, and starts it again if those change or it fails."""

    def __init__(self, client: Client, kubeconfig: str | None) -> None:
        self.feeds: dict[Kind[GenericObject], CustomResourceFeed] = {}
        self._client = client
        self._kubeconfig = kubeconfig
        self._loop = ControlLoop("kopf", self._supervise, None)
        self._operator: KopfOperator | None = None
        self._started = float("-inf")
        self._problem: str | None = None
        """Why kopf stopped, or why its API discovery fails."""

    def add(self, kind: Kind[GenericObject], stores: list[Store[Any, Any]]) -> CustomResourceFeed:
        self.feeds[kind] = CustomResourceFeed(self._client, kind, stores)
        stores[0].on_sync(self._loop.trigger)
        return self.feeds[kind]

    async def run(self) -> None:
        """The caller runs each feed's loop."""
        try:
            await self._loop.run()
        finally:
            if self._operator:
                self._operator.stop()

    def problems(self) -> list[str]:
        """Return the failures that kopf is retrying."""
        problems = [str(feed.watch_error) for feed in self.feeds.values() if feed.served and feed.watch_error]
        return [*problems, self._problem] if self._problem else problems

    def stall_problems(self, stall_timeout: float) -> list[str]:
        """Return a line for each kind that kopf has not asked for in a long time."""
        limit = self._client.timeout * _TIMEOUTS_BETWEEN_REQUESTS + stall_timeout
        silences = {
            feed.kind.plural: time.monotonic() - feed.last_request
            for feed in self.feeds.values()
            if feed.served
        }
        return [
            f"watch of {plural}: no progress for {seconds:.0f} s"
            for plural, seconds in silences.items()
            if seconds > limit
        ]

    def on_event(self, kind: Kind[GenericObject], item: GenericObject, deleted: bool) -> None:
        self.feeds[kind].apply_event(item, deleted=deleted)

    def on_request(self, request: KopfRequest) -> None:
        if request.kind is None:
            self._set_problem(str(request.error) if request.error else None)
            return
        feed = self.feeds[request.kind]
        feed.is_watched = True
        feed.last_request = time.monotonic()
        error = request.error
        if error and (error.status == HTTPStatus.NOT_FOUND or error.status in RESOURCE_VERSION_EXPIRED):
            self._stop_operator()  # kopf would either fail, or go on asking for a version that has gone.
            return
        if error and str(error) != str(feed.watch_error):
            log.warning("%s", error)
        feed.watch_error = error
        if not (error or request.is_watch):
            feed.loop.trigger()

    def on_failure(self, problem: str) -> None:
        self._set_problem(problem)
        self._stop_operator()

    def _set_problem(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            log.warning("%s", problem)
        self._problem = problem
        if problem:
            # A restart of the process would not cure an outage, so this must not fail the liveness probe.
            for feed in self.feeds.values():
                feed.last_request = time.monotonic()

    def _stop_operator(self) -> None:
        if self._operator:
            self._operator.stop()
            self._operator = None
        for feed in self.feeds.values():
            feed.is_watched = False
            feed.watch_error = None
            feed.loop.trigger()
        self._loop.trigger()

    async def _supervise(self) -> None:
        if any(feed.served is None and not feed.error for feed in self.feeds.values()):
            self._loop.requeue_after(_POLL_SECONDS)
            return
        served = {kind for kind, feed in self.feeds.items() if feed.served}
        # API discovery shows a new CRD a moment after it is served, so kopf may have missed it.
        is_overdue = time.monotonic() - self._started > watch_seconds(self._client.timeout)
        has_missed_kind = is_overdue and not all(self.feeds[kind].is_watched for kind in served)
        if self._operator and (self._operator.kinds != served or has_missed_kind):
            self._stop_operator()
        if served and not self._operator:
            await asyncio.sleep(self._started + _RESTART_SECONDS - time.monotonic())
            self._started = time.monotonic()
            self._operator = KopfOperator(served, self._kubeconfig, self._client.timeout, self)
            self._operator.start()
