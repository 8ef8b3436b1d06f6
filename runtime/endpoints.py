"""A daemon's HTTP port: `/healthz`, `/readyz` and whatever else it has to show."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.telemetry import Series
from gpuyard.kube.control_loop import ControlLoop, redact_problem
from gpuyard.runtime.metrics import exposition

log = logging.getLogger(__name__)

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def stalled_loops(chores: Iterable[ControlLoop], patience: float) -> list[str]:
    """What a restart would cure. A missing API server or driver is not among that."""
    return [f"{chore.name}: {reason}" for chore in chores if (reason := chore.stall_problem(patience))]


def failing_loops(chores: Iterable[ControlLoop]) -> list[str]:
    """Any pod can read the probes, so a cause that may name a tenant is left to the log."""
    return [f"{chore.name}: {chore.public_problem}" for chore in chores if chore.problem]


def failing_loops_without_causes(chores: Iterable[ControlLoop]) -> list[str]:
    """This is for a daemon whose every task may fail over a tenant's pod, claim or namespace."""
    return [f"{chore.name}: {redact_problem(chore.problem)}" for chore in chores if chore.problem]


def probe_response(failures: Sequence[str], notes: Sequence[str] = ()) -> web.Response:
    return web.Response(status=503 if failures else 200, text="\n".join([*(failures or ["ok"]), *notes, ""]))


def metrics(series: Iterable[Series]) -> web.Response:
    return metrics_text(exposition(series))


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
    """Yields the port. Pages are answered from memory, so no probe waits on hardware or the API server."""

    async def answer(request: web.Request) -> web.Response:
        return pages[request.path]()

    app = web.Application()
    app.add_routes(web.get(path, answer) for path in pages)
    app.add_routes(web.get(path, handler) for path, handler in (handlers or {}).items())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address, port).start()
        except OSError as error:
            raise GpuyardError(f"cannot listen on port {port}: {error.strerror}; set {setting}") from None
        log.info("listening", extra={"port": runner.addresses[0][1], "for": name})
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
