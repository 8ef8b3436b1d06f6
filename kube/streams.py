"""Exec and port-forward, over the API server's WebSocket channels.

The `kubernetes` package's asyncio client has no port-forward, and its exec mixes standard output with
standard error and drops the exit status.
"""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlencode

import aiohttp

from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import cancel_and_wait
from gpuyard.kube.errors import ApiError, error_from_response, translate_errors
from gpuyard.kube.kinds import POD

_PROTOCOL = "v4.channel.k8s.io"
# The first byte of each WebSocket message is the number of its channel.
_STDOUT_CHANNEL = 1
_STDERR_CHANNEL = 2
_STATUS_CHANNEL = 3
_DATA_CHANNEL = 0
_ERROR_CHANNEL = 1
# Each channel of a port-forward begins with the port's number.
_PORT_BYTES = 2
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class PodStreams:
    """The caller sets the deadline of each call."""

    client: Client
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"the pod {self.namespace}/{self.name}"

    async def exec(self, container: str, command: Sequence[str], limit: int) -> bytes:
        """Run the command, and return its standard output. More than `limit` bytes are an error."""
        query = [("container", container), ("stdout", "1"), ("stderr", "1")]
        query += [("command", word) for word in command]
        channels: dict[int, bytearray] = {}
        async with self._connect("exec", urlencode(query)) as websocket:
            async for channel, data in _messages(websocket):
                channels.setdefault(channel, bytearray()).extend(data)
                if sum(map(len, channels.values())) > limit:
                    raise ApiError(None, f"{self} sent more than {limit // 2**20} MiB")
        try:
            status = json.loads(channels.get(_STATUS_CHANNEL, b""))
        except ValueError:
            raise ApiError(None, f"the stream from {self} broke off") from None
        if status.get("status") != "Success":
            output = channels.get(_STDERR_CHANNEL) or channels.get(_STDOUT_CHANNEL) or b""
            last_output = output[-300:].decode(errors="replace").strip()
            raise ApiError(None, f"in {self}, {status.get('message')}: {last_output}".removesuffix(": "))
        return bytes(channels.get(_STDOUT_CHANNEL, b""))

    @asynccontextmanager
    async def forward(self, port: int) -> AsyncIterator[aiohttp.ClientSession]:
        """Yield an HTTP session that reaches a port on the pod's loopback. Give it paths as URLs."""
        session_ports: set[int] = set()
        relays: list[asyncio.Task[None]] = []
        failures: list[ApiError] = []

        def open_session_socket(_: object) -> socket.socket:
            connection = socket.socket()
            connection.bind((_LOOPBACK, 0))
            session_ports.add(connection.getsockname()[1])
            return connection

        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                await self._relay(port, reader, writer)
            except ApiError as error:
                failures.append(error)
            finally:
                writer.close()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # Any user of this machine can reach the listener, and must not borrow the caller's rights.
            peer = writer.get_extra_info("peername")
            if peer and peer[0] == _LOOPBACK and peer[1] in session_ports:
                session_ports.remove(peer[1])
                relays.append(asyncio.create_task(relay(reader, writer)))
            else:
                writer.close()

        server = await asyncio.start_server(accept, _LOOPBACK, 0)
        url = f"http://{_LOOPBACK}:{server.sockets[0].getsockname()[1]}"
        connector = aiohttp.TCPConnector(socket_factory=open_session_socket, force_close=True)
        try:
            async with aiohttp.ClientSession(url, connector=connector) as session:
                yield session
        except aiohttp.ClientError:
            # The session sees only a closed connection, and the relay knows why it was closed.
            if failures:
                raise failures[0] from None
            raise
        finally:
            server.close()
            await cancel_and_wait(relays)

    async def _relay(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with self._connect("portforward", f"ports={port}") as websocket:
            upload = asyncio.create_task(_upload(reader, websocket))
            prefix_bytes = {_DATA_CHANNEL: _PORT_BYTES, _ERROR_CHANNEL: _PORT_BYTES}
            try:
                async for channel, data in _messages(websocket):
                    payload = data[prefix_bytes.pop(channel, 0) :]
                    if channel == _ERROR_CHANNEL and payload:
                        cause = payload.decode(errors="replace")
                        raise ApiError(None, f"port {port} of {self} does not answer: {cause}")
                    writer.write(payload)
                    await writer.drain()
            finally:
                await cancel_and_wait([upload])

    @asynccontextmanager
    async def _connect(self, subresource: str, query: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        path = f"{POD.path(self.namespace, self.name)}/{subresource}"
        description = self.client.describe("GET", path)

        async def raise_refusal(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            # aiohttp's own error for a refused upgrade lacks the body, which has the server's reason.
            response = await send(request)
            if not response.ok:
                raise await error_from_response(description, response)
            return response

        with translate_errors(description, self.client.timeout):
            async with (
                self.client.session(raise_refusal) as session,
                session.ws_connect(f"{self.client.server}{path}?{query}", protocols=[_PROTOCOL]) as websocket,
            ):
                yield websocket


async def _messages(websocket: aiohttp.ClientWebSocketResponse) -> AsyncIterator[tuple[int, bytes]]:
    """Yield the channel and the data of each message."""
    async for message in websocket:
        if message.type is aiohttp.WSMsgType.BINARY and message.data:
            yield message.data[0], message.data[1:]


async def _upload(reader: asyncio.StreamReader, websocket: aiohttp.ClientWebSocketResponse) -> None:
    # The other direction reports a broken connection.
    with suppress(ConnectionError):
        while data := await reader.read(2**16):
            await websocket.send_bytes(bytes([_DATA_CHANNEL]) + data)
