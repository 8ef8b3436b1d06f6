"""The port-forward's local side. The cluster suites use it against a real kubelet."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from gpuyard.kube.errors import ApiError
from gpuyard.kube.streams import PodStreams

PORT = (8080).to_bytes(2, "little")
ANSWER = b"\0HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


@asynccontextmanager
async def forward(reply):
    """Yield a session to a pod that sends the WebSocket message `reply`. None refuses the upgrade."""

    async def serve(request):
        if reply is None:
            return web.json_response({"message": "no rights"}, status=403)
        websocket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await websocket.prepare(request)
        await websocket.send_bytes(b"\0" + PORT)
        await websocket.send_bytes(b"\1" + PORT)
        await websocket.receive()
        await websocket.send_bytes(reply)
        return websocket

    async def load():
        return ClientConfig(host=f"http://127.0.0.1:{server.port}")

    application = web.Application()
    application.router.add_get("/api/v1/namespaces/default/pods/pod/portforward", serve)
    async with (
        Server(application) as server,
        aclosing(await Client.from_loader(load, 30)) as client,
        PodStreams(client, "default", "pod").forward(8080) as session,
    ):
        yield session


async def get(reply):
    async with forward(reply) as session, session.get("/") as response:
        return await response.text()


def test_a_request_reaches_the_pod():
    assert asyncio.run(get(ANSWER)) == "hi"


def test_a_refused_upgrade_keeps_its_status():
    with pytest.raises(ApiError, match="no rights") as caught:
        asyncio.run(get(None))
    assert caught.value.status == 403


def test_a_closed_port_gives_the_kubelets_reason():
    with pytest.raises(ApiError, match="port 8080 of the pod default/pod does not answer: refused"):
        asyncio.run(get(b"\1refused"))


def test_another_local_connection_is_not_forwarded():
    async def connect():
        async with forward(ANSWER) as session:
            async with session.get("/") as response:
                port = response.url.port
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            received = await reader.read()
            writer.close()
            return received

    assert asyncio.run(connect()) == b""
