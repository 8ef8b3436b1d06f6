"""kopf's watches, which feed the indexes. It has event handlers only, so it writes nothing anywhere.

Its requests go through a session of ours. That is where failures are retried and shown, and where a
fresh listing replaces an index.
"""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from http import HTTPStatus
from typing import Any, cast
from weakref import WeakSet

import aiohttp
import kopf
from pydantic_core import from_json

from gpuyard.controller.cache.index import Index
from gpuyard.controller.cache.skimming import NUMEROUS, Skimmed
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import backoff_delays, cancel_and_wait
from gpuyard.kube.errors import ApiError, error_from_response, translate_errors
from gpuyard.kube.kinds import Kind
from gpuyard.kube.watch import RESOURCE_VERSION_EXPIRED, watch_seconds

log = logging.getLogger(__name__)

# In units of the client's timeout. A page of slices makes a long answer.
_LISTING_TIMEOUTS = 6
_PAGE = 250
# kopf looks for a new kind only when its CRD changes, which the server's list of groups shows a moment later.
_DISCOVERY_LAG_SECONDS = 1


class Watches:
    def __init__(self, client: Client, indexes: Sequence[Index[Any]]) -> None:
        self._client = client
        self._indexes = indexes
        self._asked: dict[asyncio.Task[Any], tuple[Kind, float]] = {}
        self._problems: dict[asyncio.Task[Any], tuple[Kind | None, str]] = {}
        self._requesting: WeakSet[asyncio.Task[Any]] = WeakSet()
        self._missed: dict[Kind, float] = {}

    def cover(self, served: Iterable[Kind]) -> bool:
        """Whether kopf watches all of these. One that it goes on missing fails liveness."""
        watched = {kind for task, (kind, _) in self._asked.items() if not task.done()}
        self._missed = {kind: self._missed.get(kind, time.monotonic()) for kind in set(served) - watched}
        return not self._missed

    def stuck(self, patience: float) -> list[str]:
        """The server ends each watch soon, so one that is alive keeps asking."""
        limit, now = self._client.timeout * _LISTING_TIMEOUTS + patience, time.monotonic()
        self._asked = {task: last for task, last in self._asked.items() if not task.cancelled()}
        return [
            f"watch of {kind.plural}: no progress for {now - asked:.0f} s"
            for kind, asked in (*self._asked.values(), *self._missed.items())
            if now - asked > limit
        ]

    def problems(self) -> list[tuple[Kind | None, str]]:
        """No kind stands for discovery."""
        self._problems = {task: problem for task, problem in self._problems.items() if not task.done()}
        return list(dict.fromkeys(self._problems.values()))

    async def run(self, cleanup: Callable[[], Awaitable[None]]) -> None:
        """Until SIGTERM or SIGINT. If a watch dies, this raises."""
        registry, settings = kopf.OperatorRegistry(), self._settings()
        # It would warn of each optional kind that is absent, whenever any CRD changes.
        logging.getLogger("kopf").setLevel(logging.ERROR)

        async def log_in(**_: Any) -> kopf.AiohttpSession:
            session = self._client.session(self._until_answered)
            return kopf.AiohttpSession(server=self._client.server, aiohttp_session=session)

        async def clean_up(**_: Any) -> None:
            # kopf closes the session under the requests that it has lost track of, and then waits for them.
            await cancel_and_wait(self._requesting)
            await cleanup()

        kopf.on.login(registry=registry)(log_in)
        kopf.on.cleanup(registry=registry)(clean_up)
        for number, index in enumerate(self._indexes):
            resource = index.kind.group, index.kind.version, index.kind.plural
            kopf.on.event(*resource, id=f"{index.kind.plural}-{number}", registry=registry)(_feeder(index))
            if index.labels:
                settings.watching.label_selectors[resource] = index.labels
            if index.fields:
                settings.watching.field_selectors[resource] = index.fields
        # Its default would look up the user's name, which the image's user lacks, and the host's, in DNS.
        identity: Any = "gpuyard"
        ours = asyncio.all_tasks()
        roots = await kopf.spawn_tasks(
            registry=registry, settings=settings, identity=identity, clusterwide=True, standalone=True
        )
        async with asyncio.TaskGroup() as group:
            running = group.create_task(kopf.run_tasks(roots, ignored=ours))
            await asyncio.wait(roots, return_when=asyncio.FIRST_COMPLETED)
            # kopf cancels each watch once, and would wait for ever for one that took that for a timeout.
            while not (await asyncio.wait([running], timeout=1))[0]:
                await cancel_and_wait(self._requesting)

    def _settings(self) -> kopf.OperatorSettings:
        settings, timeout = kopf.OperatorSettings(), self._client.timeout
        settings.posting.enabled = False
        settings.networking.request_timeout = None  # Each page and each attempt has a limit of ours.
        settings.networking.error_backoffs = itertools.repeat(1)
        settings.watching.server_timeout = watch_seconds(timeout)
        settings.watching.client_timeout = watch_seconds(timeout) + timeout
        # That bounds each watch. If kopf's limit ran out along with it, the next event would raise.
        settings.watching.inactivity_timeout = math.inf
        settings.watching.reconnect_backoff = 0.5
        settings.watching.chunk_size = _PAGE
        settings.queueing.idle_timeout = 1
        settings.persistence.diffbase_storage = _NoEssence()
        return settings

    async def _until_answered(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        index = next((i for i in self._indexes if request.url.path.endswith(i.kind.path())), None)
        kind, task, retries = index.kind if index else None, asyncio.current_task(), backoff_delays()
        assert task
        self._requesting.add(task)
        if self._asked and request.url.path.endswith("/apis"):
            await asyncio.sleep(_DISCOVERY_LAG_SECONDS)
        while True:
            if kind:
                self._asked[task] = kind, time.monotonic()
                self._missed.pop(kind, None)
            try:
                response, rest = await self._attempt(request, send, index)
            except _Overdue:
                raise TimeoutError from None  # kopf then asks anew.
            except ApiError as error:
                if error.status in RESOURCE_VERSION_EXPIRED and "watch" in request.url.query:
                    # kopf lists again only if it is told so inside the stream, as this makes the server do.
                    request.url = request.url.update_query(resourceVersion=1)
                elif error.status in RESOURCE_VERSION_EXPIRED:  # A listing took too long, and begins again.
                    request.url = request.url.without_query_params("continue")
                if self._problems.get(task) != (kind, str(error)) and error.status != HTTPStatus.NOT_FOUND:
                    log.warning("%s", error)
                self._problems[task] = kind, str(error)
                await asyncio.sleep(next(retries))
            else:
                self._problems.pop(task, None)
                if not rest:
                    return response
                # kopf gets the last page alone, since it would start a task for each object.
                request.url = request.url.update_query({"continue": rest})

    async def _attempt(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType, index: Index[Any] | None
    ) -> tuple[aiohttp.ClientResponse, str]:
        """With the token of the next page, if this is a listing that has one."""
        what = self._client.describe("GET", request.url.path)
        listing, rest = index and "watch" not in request.url.query, ""
        seconds = self._client.timeout * (_LISTING_TIMEOUTS - 1 if listing else 1)
        with translate_errors(what, seconds):
            async with asyncio.timeout(seconds):
                try:
                    response = await send(request)
                except TimeoutError:  # Not our own limit, which is a cancellation in here.
                    raise _Overdue from None
                if not response.ok and (index or response.status != HTTPStatus.NOT_FOUND):
                    raise await error_from_response(what, response)
                alike = [own for own in self._indexes if index and own.kind == index.kind]
                if listing:
                    page = from_json(await response.read())
                    rest = page["metadata"].get("continue", "")
                    for own in alike:
                        own.load(page["items"], first="continue" not in request.url.query, last=not rest)
                elif index and index.kind in NUMEROUS:
                    response.content = cast("aiohttp.StreamReader", Skimmed(response.content, alike))
                elif not index:
                    await response.read()
        return response, rest


class _Overdue(Exception):
    """kopf's limit on a watch has run out, after which each further attempt would fail at once."""


class _NoEssence(kopf.DiffBaseStorage):
    """kopf would copy each object to see what has changed in it, which no handler here asks."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        pass


def _feeder(index: Index[Any]) -> Callable[..., Any]:
    async def feed(event: Any, **_: Any) -> None:
        if event["type"]:  # It has none in a listing, which the index has had.
            index.take(event)

    return feed
