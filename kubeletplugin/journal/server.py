"""Serves what names pods, to those whom Kubernetes RBAC allows to read it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.domain import journal
from gpuyard.kube.client import Client
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.journal.recorder import JournalRecorder
from gpuyard.kubeletplugin.pods.tracker import PodTracker
from gpuyard.runtime.authorizer import Authorizer, Denial, bearer_token, token_digest
from gpuyard.runtime.scrape_access import ScrapeAccess


class JournalServer:
    def __init__(
        self,
        node_name: str,
        client: Client,
        recorder: JournalRecorder,
        tenants: PodTracker,
        hardware: Collection[VendorHardware],
        readings: Callable[[], Json],
    ) -> None:
        self._read = readings
        self._hardware = hardware
        self._authorizer = Authorizer(client, "journal", [journal.audience(node_name)])
        self.scrapes = ScrapeAccess(client)
        self._tenants = tenants
        self._recorder = recorder
        self._connections: dict[web.RequestHandler, bytes] = {}

    def handlers(self) -> dict[str, Handler]:
        pages = {
            journal.PATH: self._journal,
            journal.CONSUMERS_PATH: self._holders,
            journal.READINGS_PATH: self._readings,
        }
        return {path: partial(self._answer, page) for path, page in pages.items()}

    async def _answer(
        self, page: Callable[[web.Request], Awaitable[Json]], request: web.Request
    ) -> web.Response:
        if refusal := await self._refusal(request):
            return web.Response(status=refusal.status, text=refusal.reason)
        try:
            return web.json_response(await page(request))
        except (GpuyardError, OSError) as error:
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=str(error))

    async def _holders(self, request: web.Request) -> Json:
        """With `?vendor=`, also the processes that have its GPUs open."""
        asked = [own for own in self._hardware if own.profile.vendor == request.query.get("vendor")]
        found = [await asyncio.to_thread(own.processes_using_driver) for own in asked]
        processes = [f"{name} (PID {pid})" for own in found for pid, name in sorted(own.items())]
        return await self._tenants.consumers() | {"processes": processes}

    async def _readings(self, _: web.Request) -> Json:
        return self._read()

    async def _journal(self, request: web.Request) -> Json:
        try:
            after, wait = int(request.query.get("after", 0)), int(request.query.get("wait", 0))
            now = int(request.query.get("now", 0))
        except ValueError:
            raise web.HTTPBadRequest(text="after, wait and now are whole numbers") from None
        return await self._recorder.read(
            request.query.get("id", ""), after, min(wait, journal.MAX_WAIT_SECONDS), now or None
        )

    async def _refusal(self, request: web.Request) -> Denial | None:
        """As with a watch, a token that was good goes on being so on its connection."""
        digest = token_digest(token) if (token := bearer_token(request)) else None
        self._connections = {link: known for link, known in self._connections.items() if link.transport}
        if digest and self._connections.get(request.protocol) == digest:
            return None
        if not (refusal := await self._authorizer.check(token, request.remote)) and digest:
            self._connections[request.protocol] = digest
        return refusal
