"""Stands before a vendor's exporter, which listens on loopback and would name pods to anybody."""

import asyncio
import re
import signal
from contextlib import AsyncExitStack
from http import HTTPStatus

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.text import decode
from gpuyard.kube.client import Client
from gpuyard.runtime import endpoints
from gpuyard.runtime.metrics import exposition
from gpuyard.runtime.scrape_access import AUTHORIZED, ScrapeAccess

_LOOPBACK = "127.0.0.1"
_EXPORTER_SECONDS = 30
_MAX_BYTES = 16 * 2**20
_LABEL = re.compile(r'\s*(\w+)\s*=\s*"(?:[^"\\]|\\.)*"\s*,?')
_SAMPLE = re.compile(
    rf"(?P<name>[\w:]+)(?:\{{(?P<labels>(?:{_LABEL.pattern})*+)\s*\}})?(?P<value>\s[^{{}}]+)"
)
_TENANTS_LABEL = re.compile(r"(pod|container)(_.*)?|namespace|dra_.*|hpc_job|vgpu")


def without_workload_labels(text: str) -> str:
    """Returns Prometheus's text without the labels that name a workload.

    An exporter repeats a GPU's series for each pod that shares it, and only the first of those is kept.
    A line that cannot be read is left out, since it might name a pod.
    """
    lines, seen = [], set[tuple[str, ...]]()
    for line in map(str.strip, text.split("\n")):
        if line.startswith(("# HELP ", "# TYPE ")):
            lines.append(line)
        elif sample := _SAMPLE.fullmatch(line):
            labels = [
                label[0].strip().removesuffix(",")
                for label in _LABEL.finditer(sample["labels"] or "")
                if not _TENANTS_LABEL.fullmatch(label[1])
            ]
            if (series := (sample["name"], *sorted(labels))) not in seen:
                seen.add(series)
                lines.append(sample["name"] + (f"{{{','.join(labels)}}}" if labels else "") + sample["value"])
    return "".join(f"{line}\n" for line in lines)


class MetricsProxy:
    def __init__(self, access: ScrapeAccess, session: aiohttp.ClientSession, exporter_port: int) -> None:
        self._access = access
        self._session = session
        self._exporter_port = exporter_port

    def handlers(self) -> dict[str, Handler]:
        return {"/metrics": self._metrics, "/readyz": self._readyz}

    async def _metrics(self, request: web.Request) -> web.Response:
        authorized = await self._access.may_see_pod_names(request)
        try:
            text = await self._scrape()
        except (aiohttp.ClientError, GpuyardError, TimeoutError) as error:
            return web.Response(status=HTTPStatus.BAD_GATEWAY, text=self._problem(error))
        text = text.rstrip("\n") + "\n" if authorized else without_workload_labels(text)
        return endpoints.metrics_text(text.encode() + exposition([(AUTHORIZED, {}, int(authorized))]))

    async def _readyz(self, _: web.Request) -> web.Response:
        """The kubelet cannot probe the exporter's own port."""
        try:
            _reader, writer = await asyncio.open_connection(_LOOPBACK, self._exporter_port)
        except OSError as error:
            return endpoints.probe_response([self._problem(error)])
        writer.close()
        return endpoints.probe_response([])

    async def _scrape(self) -> str:
        body = bytearray()
        async with self._session.get(f"http://{_LOOPBACK}:{self._exporter_port}/metrics") as answer:
            if answer.status != HTTPStatus.OK:
                raise GpuyardError(f"its status is {answer.status}")
            async for chunk in answer.content.iter_any():
                body.extend(chunk)
                if len(body) > _MAX_BYTES:
                    raise GpuyardError(f"its page has more than {_MAX_BYTES // 2**20} MiB")
        return decode(bytes(body))

    def _problem(self, error: Exception) -> str:
        """A library's message could quote the exporter's answer, so only its type is shown."""
        cause = error if isinstance(error, GpuyardError) else type(error).__name__
        return f"the exporter on port {self._exporter_port} gives no metrics: {cause}"


async def run(
    exporter_port: int, address: str | None, port: int, kubeconfig: str | None, api_timeout: float
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        client = await Client.connect(kubeconfig, api_timeout)
        stack.push_async_callback(client.aclose)
        session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_EXPORTER_SECONDS))
        proxy = MetricsProxy(ScrapeAccess(client), await stack.enter_async_context(session), exporter_port)
        await stack.enter_async_context(endpoints.serve({}, address, port, proxy.handlers()))
        await stop.wait()
