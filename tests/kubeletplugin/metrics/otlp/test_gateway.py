"""The gateway's client, against gateways on loopback that go silent or answer without end."""

import asyncio
from contextlib import closing, suppress

import pytest

from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp import over_grpc, over_http
from gpuyard.kubeletplugin.metrics.otlp.connection import Accepted, ExportError
from gpuyard.kubeletplugin.metrics.otlp.gateway import GatewayClient
from tests.support.otlp_gateway import OtlpGateway


class Relay:
    """The connections in `silent` stay open but pass nothing on, as when the peer's machine has died."""

    def __init__(self, port):
        self.connections = []
        self.silent = []
        self._port = port

    async def accept(self, reader, writer):
        self.connections.append(writer)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)

        async def copy(source, destination):
            with suppress(OSError):
                while data := await source.read(2**16):
                    if writer not in self.silent:
                        destination.write(data)
            destination.close()

        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


def client_of(server, protocol):
    settings = OtlpSettings(
        endpoint=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}",
        grpc=protocol == "grpc",
        headers={},
        ca_file=None,
        certificate=None,
        key=None,
        server_name=None,
        skip_verify=False,
        interval=15,
    )
    return GatewayClient(settings)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_connection_that_has_gone_silent_is_replaced(protocol, monkeypatch, request):
    for module in (over_grpc, over_http):
        monkeypatch.setattr(module, "TIMEOUT_SECONDS", 2)
    gateway = OtlpGateway(protocol)
    request.addfinalizer(gateway.stop)

    async def export_around_a_silence():
        relay = Relay(gateway.port)
        async with await asyncio.start_server(relay.accept, "127.0.0.1", 0) as server:
            client = client_of(server, protocol)
            try:
                await client.export([])
                relay.silent += relay.connections
                with pytest.raises(ExportError):
                    await client.export([])
                return await client.export([])
            finally:
                client.close()

    assert asyncio.run(export_around_a_silence()) == Accepted()


def test_a_response_body_that_never_ends_does_not_block_later_pushes(monkeypatch):
    monkeypatch.setattr(over_http, "TIMEOUT_SECONDS", 2)

    async def trickle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 60000\r\n\r\n")
        with suppress(OSError), closing(writer):
            while True:
                writer.write(b" ")
                await writer.drain()
                await asyncio.sleep(0.05)

    async def export_twice():
        async with await asyncio.start_server(trickle, "127.0.0.1", 0) as server:
            with closing(client_of(server, "http")) as client:
                return [await client.export([]), await client.export([])]

    assert asyncio.run(export_twice()) == [Accepted(), Accepted()]
