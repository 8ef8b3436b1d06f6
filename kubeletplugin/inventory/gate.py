"""Serves what names pods, to those whom Kubernetes RBAC allows to read the journal."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.api import journal
from gpuyard.api.errors import GpuyardError
from gpuyard.kube.client import Client, Json
from gpuyard.kube.kinds import PHYSICAL_GPU
from gpuyard.kubeletplugin.hardware import Hardware
from gpuyard.kubeletplugin.inventory.recorder import Recorder
from gpuyard.kubeletplugin.inventory.tenants import Tenants

_TRUST_SECONDS = 600
# Any pod can reach this port, and must not be able to load the API server through it.
_REFUSAL_SECONDS = 0.2


class Gate:
    def __init__(
        self,
        node_name: str,
        client: Client,
        recorder: Recorder,
        tenants: Tenants,
        hardware: Collection[Hardware],
        readings: Callable[[], Json],
    ) -> None:
        self._read = readings
        self._hardware = hardware
        self._audience = journal.audience(node_name)
        self._tenants = tenants
        self._client = client
        self._recorder = recorder
        self._trusted: dict[bytes, float] = {}
        self._connections: dict[web.RequestHandler, bytes] = {}
        self._reviewing: set[str | None] = set()

    def handlers(self) -> dict[str, Handler]:
        pages = {
            journal.PATH: self._journal,
            journal.HOLDERS_PATH: self._holders,
            journal.READINGS_PATH: self._readings,
        }
        return {path: partial(self._answer, page) for path, page in pages.items()}

    async def _answer(
        self, page: Callable[[web.Request], Awaitable[Json]], request: web.Request
    ) -> web.Response:
        try:
            await self._admit(request)
            return web.json_response(await page(request))
        except (GpuyardError, OSError) as error:
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=str(error))

    async def _holders(self, request: web.Request) -> Json:
        """With `?vendor=`, also the processes that have its GPUs open."""
        asked = [own for own in self._hardware if own.dialect.vendor == request.query.get("vendor")]
        found = [await asyncio.to_thread(own.openers) for own in asked]
        processes = [f"{name} (PID {pid})" for own in found for pid, name in sorted(own.items())]
        return await self._tenants.holders() | {"processes": processes}

    async def _readings(self, _: web.Request) -> Json:
        return self._read()

    async def _journal(self, request: web.Request) -> Json:
        try:
            after, wait = int(request.query.get("after", 0)), int(request.query.get("wait", 0))
        except ValueError:
            raise web.HTTPBadRequest(text="after and wait are whole numbers") from None
        return await self._recorder.read(
            request.query.get("id", ""), after, min(wait, journal.MAX_WAIT_SECONDS)
        )

    async def _admit(self, request: web.Request) -> None:
        """As with a watch, a token that was good goes on being so on its connection."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token or not token.isascii():
            raise web.HTTPUnauthorized(text="a bearer token is needed")
        digest, now = hashlib.sha256(token.encode()).digest(), time.monotonic()
        self._trusted = {known: until for known, until in self._trusted.items() if until > now}
        self._connections = {own: known for own, known in self._connections.items() if own.transport}
        if digest not in self._trusted and self._connections.get(request.protocol) != digest:
            await self._review_in_turn(token, request.remote)
            self._trusted[digest] = now + _TRUST_SECONDS
        self._connections[request.protocol] = digest

    async def _review_in_turn(self, token: str, caller: str | None) -> None:
        if caller in self._reviewing:
            raise web.HTTPTooManyRequests(text="another token of yours is being checked")
        self._reviewing.add(caller)
        try:
            await self._review(token)
        except (web.HTTPError, GpuyardError):
            await asyncio.sleep(_REFUSAL_SECONDS)
            raise
        finally:
            self._reviewing.discard(caller)

    async def _review(self, token: str) -> None:
        asked = {"spec": {"token": token, "audiences": [self._audience]}}
        found = (await self._client.create("/apis/authentication.k8s.io/v1/tokenreviews", asked))["status"]
        if not (found.get("authenticated") and self._audience in found.get("audiences", ())):
            raise web.HTTPUnauthorized(text=f"the token is not valid for the audience {self._audience}")
        action = {"verb": "get", "group": PHYSICAL_GPU.group, "resource": PHYSICAL_GPU.plural}
        spec = {
            "user": found["user"]["username"],
            "groups": found["user"].get("groups", []),
            "resourceAttributes": action | {"subresource": "journal"},
        }
        review = await self._client.create(
            "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec}
        )
        if not review["status"].get("allowed"):
            raise web.HTTPForbidden(text=f"{spec['user']} may not get {PHYSICAL_GPU.plural}/journal")
