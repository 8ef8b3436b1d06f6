"""The plugin's HTTP requests to a controller on this machine."""

import asyncio
import socket

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.shared.controller_client import query_local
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
