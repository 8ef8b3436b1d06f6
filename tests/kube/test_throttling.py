"""What the client does when the API server is busy."""

import asyncio
import json
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from gpuyard.kube import streams, throttling
from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from gpuyard.kube.errors import ApiError
from tests.support.http_servers import Responder

DONE = 200, {}, b'{"metadata": {}, "object": {}}\n'


def busy(seconds, status=429, body=b"Too many requests, please try again later."):
    return status, {} if seconds is None else {"Retry-After": seconds}, body


@pytest.fixture
def call(monkeypatch):
    """The pauses move a clock of the test's own, so nothing waits."""
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(throttling, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(throttling, "time", SimpleNamespace(monotonic=lambda: sum(pauses)))

    def run(request, *answers):
        """Returns the error if there is one, the pauses, and the bodies that the server got."""

        async def load():
            return ClientConfig(host=f"http://127.0.0.1:{server.server_port}")

        async def attempt():
            async with aclosing(await Client.from_loader(load, 30)) as client:
                try:
                    await request(client)
                except ApiError as error:
                    return error

        remaining = iter(answers)
        with Responder(lambda *_: next(remaining)) as server:
            return asyncio.run(attempt()), pauses, [body for _, _, body in server.requests]

    return run


async def create(client):
    await client.create("/api/v1/things", {"a": 1})


async def watch(client):
    assert len([event async for event in client.watch("/api/v1/things", {"watch": 1}, 120)]) == 2


async def execute(client):
    await streams.PodStreams(client, "default", "pod").exec("main", ["true"], 100)


@pytest.mark.parametrize(("request_", "body"), [(create, b'{"a": 1}'), (watch, b"")])
def test_a_request_is_sent_again_after_the_time_that_the_server_asks_for(call, request_, body):
    assert call(request_, busy(2), busy(5, 503), DONE) == (None, [2, 5], [body] * 3)


def test_an_exec_is_sent_again_too(call):
    error, pauses, _ = call(execute, busy(3), (404, {}, b"no such pod"))
    assert error.status == 404
    assert pauses == [3]


@pytest.mark.parametrize(("seconds", "waited"), [(12, [12, 12]), (30, []), (0, [0] * 10)])
def test_the_refusal_is_shown_once_the_retries_are_used_up(call, seconds, waited):
    error, pauses, _ = call(create, *[busy(seconds)] * 11)
    assert error.status == 429
    assert "Too many requests" in str(error)
    assert pauses == waited


@pytest.mark.parametrize("answer", [busy(None), busy("soon"), busy(-1), busy(1, 403), busy(1, 504)])
def test_other_refusals_are_final(call, answer):
    error, pauses, bodies = call(create, answer)
    assert error.status == answer[0]
    assert pauses == []
    assert len(bodies) == 1


def test_an_eviction_is_retried_only_until_a_disruption_budget_refuses_it(call):
    cause = {"reason": "DisruptionBudget", "message": "The disruption budget keep is still being processed."}
    refused = json.dumps({"message": "Cannot evict pod.", "details": {"causes": [cause]}}).encode()
    error, pauses, _ = call(create, busy(1), busy(10, body=refused))
    assert str(error).endswith(cause["message"])
    assert pauses == [1]
