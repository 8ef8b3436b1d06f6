"""Runs kopf with one plain event handler for each of our custom resources.

Event handlers make kopf store nothing on any object. It runs in a thread with an event loop of its own,
which is how kopf's manual embeds it: in our loop, it would take over the signals, and cancel our tasks
whenever it stops.
"""

import asyncio
import itertools
import logging
import math
import threading
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import aiohttp
import kopf

from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import cancel_and_wait
from gpuyard.kube.errors import ApiError, error_from_response, translate_errors
from gpuyard.kube.informer import watch_seconds
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import GenericObject

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


@dataclass(frozen=True)
class KopfRequest:
    """The outcome of one request that kopf made."""

    kind: Kind[GenericObject] | None
    """None for API discovery."""
    is_watch: bool
    error: ApiError | None


class KopfListener(Protocol):
    """Its methods are called in the event loop that started the operator."""

    def on_event(self, kind: Kind[GenericObject], item: GenericObject, deleted: bool, /) -> None: ...

    def on_request(self, request: KopfRequest, /) -> None: ...

    def on_failure(self, problem: str, /) -> None:
        """kopf has stopped, since it met an error that it does not retry."""


class KopfOperator:
    """One run of kopf, for a fixed set of kinds."""

    def __init__(
        self,
        kinds: Collection[Kind[GenericObject]],
        kubeconfig: str | None,
        timeout: float,
        listener: KopfListener,
    ) -> None:
        self.kinds = kinds
        self._kubeconfig = kubeconfig
        self._timeout = timeout
        self._listener = listener
        self._listener_loop = asyncio.get_running_loop()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._kopf_loop = self._runner.get_loop()
        self._stop_flag = asyncio.Event()
        self._stopped = False

    def start(self) -> None:
        # kopf would log each retry as an error. The listener logs each failure once.
        logging.getLogger("kopf").setLevel(logging.CRITICAL)
        threading.Thread(target=self._run_thread, name="kopf", daemon=True).start()

    def stop(self) -> None:
        """Return at once, so that a hung request cannot delay a shutdown. The listener hears no more."""
        self._stopped = True
        with suppress(RuntimeError):  # kopf has already failed, and its loop is closed.
            self._kopf_loop.call_soon_threadsafe(self._stop_flag.set)

    def _run_thread(self) -> None:
        # kopf's callbacks raise when its tasks are cancelled from outside, which is how each run ends.
        self._kopf_loop.set_exception_handler(lambda _, context: log.debug("kopf: %s", context["message"]))
        with self._runner:
            self._runner.run(self._run_until_stopped())

    async def _run_until_stopped(self) -> None:
        async with AsyncExitStack() as cleanup:
            try:
                tasks = await self._spawn_kopf(cleanup)
                stopping = asyncio.create_task(self._stop_flag.wait())
                ended, _ = await asyncio.wait([*tasks, stopping], return_when=asyncio.FIRST_COMPLETED)
                ended.pop().result()
                problem = "one of its tasks has ended"
            except Exception as error:  # kopf's errors have no common base class.
                problem = f"{type(error).__name__}: {error}"
            self._notify(self._listener.on_failure, f"kopf stopped, and is started again: {problem}")
            # kopf's own shutdown cancels each watch once, and hangs if a watch swallows that cancellation.
            await cancel_and_wait(asyncio.all_tasks() - {asyncio.current_task()})

    async def _spawn_kopf(self, cleanup: AsyncExitStack) -> Collection[asyncio.Task[Any]]:
        # A client belongs to one event loop, so this thread needs its own.
        client = await Client.connect(self._kubeconfig, self._timeout)
        cleanup.push_async_callback(client.aclose)
        registry = kopf.OperatorRegistry()
        self._register_login(registry, client, cleanup)
        for kind in self.kinds:
            self._register_handler(registry, kind)
        # The default identity needs the user's name, which the image lacks, and a DNS lookup.
        identity: Any = "gpuyard"
        return await kopf.spawn_tasks(
            registry=registry, settings=self._settings(), identity=identity, clusterwide=True, standalone=True
        )

    def _register_handler(self, registry: kopf.OperatorRegistry, kind: Kind[GenericObject]) -> None:
        async def handle(event: Any, **_: Any) -> None:
            self._notify(self._listener.on_event, kind, event["object"], event["type"] == "DELETED")

        kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)(handle)

    def _register_login(
        self, registry: kopf.OperatorRegistry, client: Client, cleanup: AsyncExitStack
    ) -> None:
        """Give kopf a session with the credentials, proxy and TLS rules of all our other requests."""
        logins = itertools.count()

        async def log_in(**_: Any) -> kopf.AiohttpSession:
            if next(logins):  # Even freshly loaded credentials were refused.
                await asyncio.sleep(_RETRY_SECONDS)
            session = client.session(trace_configs=[self._trace_config(client)])
            cleanup.push_async_callback(session.close)
            return kopf.AiohttpSession(server=client.server, aiohttp_session=session)

        kopf.on.login(registry=registry)(log_in)

    def _settings(self) -> kopf.OperatorSettings:
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        # We start a new operator when a CRD comes or goes, so kopf need not watch every CRD as well.
        settings.scanning.disabled = True
        settings.process.ultimate_exiting_timeout = None  # It would kill the process after a failure.
        settings.networking.request_timeout = self._timeout
        settings.networking.error_backoffs = itertools.repeat(_RETRY_SECONDS)
        settings.watching.server_timeout = watch_seconds(self._timeout)
        settings.watching.client_timeout = watch_seconds(self._timeout) + self._timeout
        settings.watching.inactivity_timeout = math.inf  # The client's timeout already bounds each watch.
        settings.watching.reconnect_backoff = 0.5
        return settings

    def _trace_config(self, client: Client) -> aiohttp.TraceConfig:
        """kopf retries in silence, so the probes learn how its requests end from aiohttp's tracing."""

        def report(path: str, is_watch: bool, error: ApiError | None) -> None:
            kind = next((kind for kind in self.kinds if path.endswith(kind.path())), None)
            self._notify(self._listener.on_request, KopfRequest(kind, is_watch, error))

        async def on_response(_: object, __: object, request: aiohttp.TraceRequestEndParams) -> None:
            error = None
            if not request.response.ok:
                error = await error_from_response(client.describe("GET", request.url.path), request.response)
            report(request.url.path, "watch" in request.url.query, error)

        async def on_exception(_: object, __: object, request: aiohttp.TraceRequestExceptionParams) -> None:
            if isinstance(request.exception, aiohttp.ClientError | OSError):
                try:
                    with translate_errors(client.describe("GET", request.url.path), self._timeout):
                        raise request.exception
                except ApiError as error:
                    report(request.url.path, "watch" in request.url.query, error)

        config = aiohttp.TraceConfig()
        config.on_request_end.append(on_response)
        config.on_request_exception.append(on_exception)
        return config

    def _notify(self, method: Callable[..., None], *arguments: object) -> None:
        def call() -> None:
            if not self._stopped:
                method(*arguments)

        with suppress(RuntimeError):  # The process is exiting, and the listener's loop is closed.
            self._listener_loop.call_soon_threadsafe(call)
