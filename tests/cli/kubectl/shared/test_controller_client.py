"""The plugin's HTTP requests to the controller, on this machine or through a port-forward."""

import asyncio
import json
import socket
from contextlib import aclosing

import pytest
from aiohttp import test_utils, web

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.shared.controller_client import query_leader, query_local
from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from tests.support.http_servers import Responder


def query(port, seconds=30, **parameters):
    return asyncio.run(query_local(port, "/v1/find", parameters, seconds))


def test_an_answer_is_parsed_as_json():
    with Responder(lambda *_: (200, {}, b'{"gpus": []}')) as server:
        assert query(server.server_port) == {"gpus": []}


def test_a_parameter_cannot_add_another():
    with Responder(lambda *_: (200, {}, b"{}")) as server:
        query(server.server_port, gpu="a&pod=b #\udcff")
    assert [path for _, path, _ in server.requests] == ["/v1/find?gpu=a%26pod%3Db+%23?"]


def test_the_controllers_refusal_becomes_the_error():
    with (
        Responder(lambda *_: (404, {}, b"the history has no GPU 42")) as server,
        pytest.raises(GpuyardError, match=r"^the history has no GPU 42$"),
    ):
        query(server.server_port)


def test_half_an_answer_is_an_error():
    with (
        Responder(lambda *_: (200, {}, b'{"gpus": [')) as server,
        pytest.raises(GpuyardError, match="broke off"),
    ):
        query(server.server_port)


def test_a_closed_port_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        with pytest.raises(GpuyardError, match=f"no controller listens on port {port}"):
            query(port)


def test_a_silent_controller_ends_at_the_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(GpuyardError, match="--api-timeout"):
        query(silent.getsockname()[1], seconds=0.05)


async def query_through_api_server(port_forward):
    """Query the leader through a stand-in for the API server, which forwards ports with that handler."""

    async def lease(request):
        return web.json_response({"metadata": {}, "spec": {"holderIdentity": "controller-0_1f2e"}})

    app = web.Application()
    app.router.add_get("/apis/coordination.k8s.io/v1/namespaces/gpuyard/leases/gpuyard-controller", lease)
    app.router.add_get("/api/v1/namespaces/gpuyard/pods/controller-0/portforward", port_forward)
    async with test_utils.TestServer(app) as server:

        async def load():
            return ClientConfig(host=f"http://127.0.0.1:{server.port}")

        async with aclosing(await Client.from_loader(load, 30)) as client:
            return await query_leader(client, "gpuyard", "/v1/find", {"gpu": "42"})


def test_the_leader_is_reached_through_a_port_forward():
    async def port_forward(request):
        websocket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await websocket.prepare(request)
        # The first byte of a message is its channel, and a channel begins with the port's number.
        await websocket.send_bytes(b"\0" + int(request.query["ports"]).to_bytes(2, "little"))
        request_line = (await websocket.receive_bytes())[1:].splitlines()[0].decode()
        body = json.dumps({"saw": request_line})
        await websocket.send_bytes(f"\0HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        await websocket.close()
        return websocket

    assert asyncio.run(query_through_api_server(port_forward)) == {"saw": "GET /v1/find?gpu=42 HTTP/1.1"}


@pytest.mark.parametrize(
    ("status", "advice"), [(403, "ask for the Role gpuyard/gpuyard-history-reader"), (404, "try again")]
)
def test_a_refused_port_forward_says_what_to_do(status, advice):
    async def refuse(request):
        return web.json_response({"message": "refused"}, status=status)

    with pytest.raises(GpuyardError, match=advice):
        asyncio.run(query_through_api_server(refuse))
