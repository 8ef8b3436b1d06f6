"""The HTTP server of a gpuyard process: `/healthz`, `/readyz`, `/metrics` and any other endpoint it has."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.control_loop import ControlLoop, redact_problem
from gpuyard.runtime.metrics import exposition

log = logging.getLogger(__name__)

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def stalled_loops(loops: Iterable[ControlLoop], stall_timeout: float) -> list[str]:
    """Describe the loops that make no progress, which a restart would cure.

    A loop that fails because the API server or a GPU driver is missing is not stalled.
    """
    problems = [(loop.name, loop.stall_problem(stall_timeout)) for loop in loops]
    return [f"{name}: {problem}" for name, problem in problems if problem]


def failing_loops(loops: Iterable[ControlLoop]) -> list[str]:
    """Describe the loops that fail. Any pod can read the probes, so causes that name pods are left out."""
    return [f"{loop.name}: {loop.public_problem}" for loop in loops if loop.problem]


def failing_loops_without_causes(loops: Iterable[ControlLoop]) -> list[str]:
    """Name the loops that fail, for a process in which any error may name a pod, claim or namespace."""
    return [f"{loop.name}: {redact_problem(loop.problem)}" for loop in loops if loop.problem]


def probe_response(failures: Sequence[str], notes: Sequence[str] = ()) -> web.Response:
    """Answer a probe with 503 and the failures, or with 200 and "ok". The notes follow in both cases."""
    status = HTTPStatus.SERVICE_UNAVAILABLE if failures else HTTPStatus.OK
    lines = [*(failures or ["ok"]), *notes]
    return web.Response(status=status, text="".join(f"{line}\n" for line in lines))


def metrics_response(registry: CollectorRegistry) -> web.Response:
    return metrics_text(exposition(registry.collect()))


def metrics_text(text: bytes) -> web.Response:
    return web.Response(body=text, headers={"Content-Type": _PROMETHEUS_TEXT})


@asynccontextmanager
async def serve(
    pages: Mapping[str, Callable[[], web.Response]],
    address: str | None,
    port: int,
    handlers: Mapping[str, Handler] | None = None,
    *,
    name: str = "metrics",
    setting: str = "--metrics-port",
) -> AsyncIterator[int]:
    """Serve GET requests by path, and yield the port that was bound.

    `pages` answer from memory, so that no probe waits for hardware or the API server. `handlers` are for
    answers that depend on the request. `setting` is what the user changes if the port is taken.
    """

    async def serve_page(request: web.Request) -> web.Response:
        return pages[request.path]()

    app = web.Application()
    app.add_routes(web.get(path, serve_page) for path in pages)
    app.add_routes(web.get(path, handler) for path, handler in (handlers or {}).items())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address, port).start()
        except OSError as error:
            raise GpuyardError(f"cannot listen on port {port}: {error.strerror}; set {setting}") from None
        bound_port = runner.addresses[0][1]
        log.info("listening", extra={"port": bound_port, "for": name})
        yield bound_port
    finally:
        await runner.cleanup()
