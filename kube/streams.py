"""Exec and port-forward, over the API server's WebSocket channels."""

import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

import aiohttp

from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError, error_from_response, translate_errors
from gpuyard.kube.kinds import POD

_PROTOCOL = "v4.channel.k8s.io"
_STDOUT, _STDERR, _STATUS = 1, 2, 3
_DATA, _ERROR = 0, 1
_PORT_BYTES = 2


@dataclass(frozen=True)
class PodStreams:
    client: Client
    namespace: str
    name: str

    async def exec(self, container: str, command: Sequence[str], limit: int) -> bytes:
        """Its standard output. The caller sets the deadline."""
        query = [
            ("container", container),
            ("stdout", "1"),
            ("stderr", "1"),
            *(("command", c) for c in command),
        ]
        said = await self._exchange("exec", urlencode(query), None, limit)
        try:
            status = json.loads(said.get(_STATUS, b""))
        except ValueError:
            raise ApiError(None, f"the stream from {self} broke off") from None
        if status.get("status") != "Success":
            last = (said.get(_STDERR) or said.get(_STDOUT) or b"")[-300:].decode(errors="replace").strip()
            raise ApiError(None, f"in {self}, {status.get('message')}: {last}".removesuffix(": "))
        return bytes(said.get(_STDOUT, b""))

    async def ask(self, port: int, request: bytes, limit: int) -> bytes:
        """Send to a port on the pod's loopback, and read until it closes. The caller sets the deadline."""
        said = await self._exchange("portforward", f"ports={port}", bytes([_DATA]) + request, limit)
        # Each channel begins with the port's number.
        answer, error = (said.get(channel, b"")[_PORT_BYTES:] for channel in (_DATA, _ERROR))
        if not answer:
            raise ApiError(None, f"port {port} of {self} does not answer: {error.decode(errors='replace')}")
        return bytes(answer)

    def __str__(self) -> str:
        return f"the pod {self.namespace}/{self.name}"

    async def _exchange(self, verb: str, query: str, first: bytes | None, limit: int) -> dict[int, bytearray]:
        path, said = f"{POD.path(self.namespace, self.name)}/{verb}", dict[int, bytearray]()
        what = self.client.describe("GET", path)

        async def upgraded(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            if not (response := await send(request)).ok:
                raise await error_from_response(what, response)
            return response

        with translate_errors(what, self.client.timeout):
            async with (
                self.client.session(upgraded) as session,
                session.ws_connect(f"{self.client.server}{path}?{query}", protocols=[_PROTOCOL]) as socket,
            ):
                if first:
                    await socket.send_bytes(first)
                async for frame in _frames(socket):
                    said.setdefault(frame[0], bytearray()).extend(frame[1:])
                    if sum(map(len, said.values())) > limit:
                        raise ApiError(None, f"{self} sent more than {limit // 2**20} MiB")
        return said


async def _frames(socket: aiohttp.ClientWebSocketResponse) -> AsyncIterator[bytes]:
    async for message in socket:
        if message.type is aiohttp.WSMsgType.BINARY and message.data:
            yield message.data
