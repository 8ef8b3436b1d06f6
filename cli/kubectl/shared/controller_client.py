"""Asks the controller, through a port-forward to the replica that leads."""

import asyncio
import io
import json
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlencode

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import CLUSTER_POLICY, LEASE
from gpuyard.kube.streams import PodStreams

_MAX_BYTES = 64 * 2**20
_USUAL_NAMESPACE = "gpuyard"


def request(path: str, query: Mapping[str, str]) -> bytes:
    return f"GET {path}?{urlencode(query, errors='replace')} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode()


async def directly(asked: bytes, port: int, seconds: float) -> Json:
    async def exchange() -> bytes:
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
        except ConnectionError:
            raise GpuyardError(f"no controller listens on port {port} of this machine") from None
        try:
            writer.write(asked)
            return await reader.read()
        finally:
            writer.close()

    return await _answer(exchange(), seconds)


async def forwarded(asked: bytes, client: Client, namespace: str | None) -> Json:
    namespace = namespace or await find_controller_namespace(client)
    try:
        lease = await client.get_or_none(LEASE.path(namespace, history.CONTROLLER_NAME)) or {}
        if not (holder := lease.get("spec", {}).get("holderIdentity")):
            raise GpuyardError(
                f"no controller is running in the namespace {namespace}; is gpuyard installed? If it is in "
                "another, set --controller-namespace"
            )
        pod = PodStreams(client, namespace, holder.rpartition("_")[0])
        return await _answer(pod.ask(history.PORT, asked, _MAX_BYTES), client.timeout)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise GpuyardError("the controller that led has gone; try again in a moment") from None
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        raise GpuyardError(
            f"you may not read the history; ask for the Role {namespace}/gpuyard-history-reader"
        ) from None


async def find_controller_namespace(client: Client) -> str:
    with suppress(ApiError):  # One who may read only the history may not list policies.
        for policy in await client.list_or_none(CLUSTER_POLICY.path()) or ():
            if namespace := policy.get("status", {}).get("namespace"):
                return str(namespace)
    return _USUAL_NAMESPACE


async def _answer(exchange: Awaitable[bytes], seconds: float) -> Json:
    try:
        async with asyncio.timeout(seconds):
            raw = await exchange
    except TimeoutError:
        raise GpuyardError(f"there was no answer within {seconds:g} s; see --api-timeout") from None
    socket: Any = SimpleNamespace(makefile=lambda _: io.BytesIO(raw))
    try:
        (response := HTTPResponse(socket)).begin()
        if response.status != HTTPStatus.OK:
            raise GpuyardError(response.read().decode(errors="replace"))
        return dict(json.loads(response.read()))
    except (HTTPException, ValueError):
        raise GpuyardError("the controller's answer broke off; try again") from None
