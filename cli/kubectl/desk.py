"""Asks the controller, through a port-forward to the replica that leads."""

import asyncio
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlencode

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.fleet import Access
from gpuyard.kube.client import Client, Json
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POLICY
from gpuyard.kube.lease import LEASE
from gpuyard.kube.streams import Pod

_MAX_BYTES = 64 * 2**20
_USUAL_NAMESPACE = "gpuyard"


@dataclass(frozen=True)
class Desk:
    kubeconfig: str | None
    context: str | None
    namespace: str | None
    local_port: int | None
    timeout: float

    def ask(self, path: str, query: Mapping[str, str]) -> Json:
        target = f"{path}?{urlencode(query, errors='replace')}"
        raw = asyncio.run(self._exchange(f"GET {target} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode()))
        socket: Any = SimpleNamespace(makefile=lambda _: io.BytesIO(raw))
        try:
            (response := HTTPResponse(socket)).begin()
            if response.status != HTTPStatus.OK:
                raise GpuyardError(response.read().decode(errors="replace"))
            return dict(json.loads(response.read()))
        except (HTTPException, ValueError):
            raise GpuyardError("the controller's answer broke off; try again") from None

    async def _exchange(self, request: bytes) -> bytes:
        try:
            async with asyncio.timeout(self.timeout):
                return await (self._directly(request) if self.local_port else self._forwarded(request))
        except TimeoutError:
            raise GpuyardError(f"there was no answer within {self.timeout:g} s") from None

    async def _directly(self, request: bytes) -> bytes:
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.local_port)
        except ConnectionError:
            raise GpuyardError(f"no controller listens on port {self.local_port} of this machine") from None
        try:
            writer.write(request)
            return await reader.read()
        finally:
            writer.close()

    async def _forwarded(self, request: bytes) -> bytes:
        async with Access(self.kubeconfig, self.context, self.timeout).client() as client:
            namespace = self.namespace or await _home(client)
            try:
                lease = await client.find(LEASE.path(namespace, history.CONTROLLER)) or {}
                if not (holder := lease.get("spec", {}).get("holderIdentity")):
                    raise GpuyardError(
                        f"no controller is running in the namespace {namespace}; if it is in another, set "
                        "--controller-namespace"
                    )
                return await Pod(client, namespace, holder.rpartition("_")[0]).ask(
                    history.PORT, request, _MAX_BYTES
                )
            except ApiError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    raise GpuyardError("the controller that led has gone; try again in a moment") from None
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                raise GpuyardError(
                    f"you may not read the history; ask for the Role {namespace}/gpuyard-history-reader"
                ) from None


async def _home(client: Client) -> str:
    with suppress(ApiError):  # One who may read only the history may not list policies.
        for policy in await client.items(POLICY.path()) or ():
            if namespace := policy.get("status", {}).get("namespace"):
                return str(namespace)
    return _USUAL_NAMESPACE
