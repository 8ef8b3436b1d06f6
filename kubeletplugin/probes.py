"""The agent's HTTP port: `/healthz`, `/readyz` and `/metrics`."""

import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Trouble
from gpuyard.kubeletplugin.chore import Chore
from gpuyard.kubeletplugin.registration import Registration
from gpuyard.kubeletplugin.reporter import summary
from gpuyard.kubeletplugin.state import Node
from gpuyard.vendors.dialect import Dialect

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Probes:
    """Everything is answered from memory, so no request waits on hardware."""

    node: Node
    dialects: Collection[Dialect]
    registrations: Sequence[Registration]
    essential: Sequence[Chore]
    """Those without which pods get no GPU."""
    background: Sequence[Chore]
    stall_timeout: float

    def stuck(self) -> list[str]:
        """What a restart would cure. A missing API server or driver is not among that."""
        return [
            f"{c.name}: {reason}"
            for c in (*self.essential, *self.background)
            if (reason := c.stuck(self.stall_timeout))
        ]

    def unready(self) -> list[str]:
        # A bad GPU must not hold up a rollout, but a driver that hangs on every card is the agent's news.
        hung = [
            f"{vendor}: the driver does not answer"
            for vendor, gpus in self.node.state.gpus.items()
            if gpus and all(gpu.problem and gpu.problem.kind is Trouble.HUNG for gpu in gpus)
        ]
        failing = [f"{chore.name}: {chore.problem}" for chore in self.essential if chore.problem]
        return [*self.stuck(), *failing, *filter(None, (r.problem() for r in self.registrations)), *hung]

    def summary(self) -> list[str]:
        return [line for dialect in self.dialects for line in summary(self.node.state, dialect)]


@asynccontextmanager
async def serve(probes: Probes, address: str | None, port: int) -> AsyncIterator[None]:
    def verdict(failures: Callable[[], list[str]], notes: Callable[[], list[str]]) -> web.Response:
        lines = failures()
        return web.Response(status=503 if lines else 200, text="\n".join([*(lines or ["ok"]), *notes(), ""]))

    async def healthz(_: web.Request) -> web.Response:
        return verdict(probes.stuck, list)

    async def readyz(_: web.Request) -> web.Response:
        return verdict(probes.unready, probes.summary)

    async def metrics(_: web.Request) -> web.Response:
        from gpuyard.kubeletplugin.metrics import CONTENT_TYPE, render  # Not at start, which it would slow.

        return web.Response(
            body=render(probes.node.state, probes.dialects), headers={"Content-Type": CONTENT_TYPE}
        )

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address, port).start()
        except OSError as error:
            raise GpuyardError(
                f"cannot listen on port {port}: {error.strerror}; set --metrics-port"
            ) from None
        log.info("listening", extra={"port": runner.addresses[0][1]})
        yield
    finally:
        await runner.cleanup()
