"""A proxy in front of a vendor's exporter, which hides the names of pods from unauthorized scrapes.

The exporter listens on loopback, because it would name pods to anybody.
"""

import asyncio
import re
import signal
from contextlib import AsyncExitStack
from http import HTTPStatus

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.client import Client
from gpuyard.runtime import endpoints
from gpuyard.runtime.metrics import exposition
from gpuyard.runtime.scrape_access import ScrapeAccess, scrape_authorized_metric

_LOOPBACK = "127.0.0.1"
_EXPORTER_TIMEOUT_SECONDS = 30
_MAX_BYTES = 16 * 2**20
# prometheus-client's parser is not used: it renames counters that lack `_total`, as DCGM Exporter's do.
_LABEL = re.compile(r'\s*(\w+)\s*=\s*"(?:[^"\\]|\\.)*"\s*,?')
_SAMPLE = re.compile(
    rf"(?P<name>[\w:]+)(?:\{{(?P<labels>(?:{_LABEL.pattern})*+)\s*\}})?(?P<value>\s[^{{}}]+)"
)
_WORKLOAD_LABEL = re.compile(r"(pod|container)(_.*)?|namespace|dra_.*|hpc_job|vgpu")


def without_workload_labels(text: str) -> str:
    """Return Prometheus's text format without the labels that name a workload.

    An exporter repeats a GPU's series for each pod that shares the GPU, and only the first is kept.
    A line that cannot be parsed is left out, because it might name a pod.
    """
    lines = []
    seen_series: set[tuple[str, ...]] = set()
    for line in map(str.strip, text.split("\n")):
        if line.startswith(("# HELP ", "# TYPE ")):
            lines.append(line)
            continue
        sample = _SAMPLE.fullmatch(line)
        if not sample:
            continue
        labels = [
            label[0].strip().removesuffix(",")
            for label in _LABEL.finditer(sample["labels"] or "")
            if not _WORKLOAD_LABEL.fullmatch(label[1])
        ]
        series = (sample["name"], *sorted(labels))
        if series not in seen_series:
            seen_series.add(series)
            label_text = "{" + ",".join(labels) + "}" if labels else ""
            lines.append(sample["name"] + label_text + sample["value"])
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
            text = await self._scrape_exporter()
        except (aiohttp.ClientError, GpuyardError, TimeoutError) as error:
            return web.Response(status=HTTPStatus.BAD_GATEWAY, text=self._describe_failure(error))
        text = text.rstrip("\n") + "\n" if authorized else without_workload_labels(text)
        added = exposition([scrape_authorized_metric(authorized=authorized)])
        return endpoints.metrics_text(text.encode() + added)

    async def _readyz(self, _: web.Request) -> web.Response:
        """Check the exporter's port for the kubelet, which cannot reach the pod's loopback."""
        try:
            _reader, writer = await asyncio.open_connection(_LOOPBACK, self._exporter_port)
        except OSError as error:
            return endpoints.probe_response([self._describe_failure(error)])
        writer.close()
        return endpoints.probe_response([])

    async def _scrape_exporter(self) -> str:
        body = bytearray()
        async with self._session.get(f"http://{_LOOPBACK}:{self._exporter_port}/metrics") as response:
            if response.status != HTTPStatus.OK:
                raise GpuyardError(f"its status is {response.status}")
            async for chunk in response.content.iter_any():
                body.extend(chunk)
                if len(body) > _MAX_BYTES:
                    raise GpuyardError(f"its page has more than {_MAX_BYTES // 2**20} MiB")
        return body.decode("utf-8-sig", errors="replace")

    def _describe_failure(self, error: Exception) -> str:
        """A library's message could quote the exporter's response, so only the error's type is shown."""
        cause = error if isinstance(error, GpuyardError) else type(error).__name__
        return f"the exporter on port {self._exporter_port} gives no metrics: {cause}"


async def run(
    exporter_port: int, address: str | None, port: int, kubeconfig: str | None, api_timeout: float
) -> None:
    """Serve the exporter's metrics until SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with AsyncExitStack() as stack:
        client = await Client.connect(kubeconfig, api_timeout)
        stack.push_async_callback(client.aclose)
        timeout = aiohttp.ClientTimeout(total=_EXPORTER_TIMEOUT_SECONDS)
        session = await stack.enter_async_context(aiohttp.ClientSession(timeout=timeout))
        proxy = MetricsProxy(ScrapeAccess(client), session, exporter_port)
        await stack.enter_async_context(endpoints.serve({}, address, port, proxy.handlers()))
        await stop.wait()
