"""What `kubectl gpu smoke --class` leaves behind for `status` to find."""

import asyncio
import json
from contextlib import aclosing

import pytest

from e2e.sandbox.names import NVIDIA
from gpuyard.cli.kubectl.commands import smoke
from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from tests.support.http_servers import Responder


@pytest.mark.parametrize(
    ("result", "may_patch", "patches", "told"),
    [("failed", True, 1, True), ("failed", False, 1, False), ("passed", True, 0, False)],
)
def test_a_failure_asks_the_controller_to_validate_the_node(result, may_patch, patches, told):
    report = json.dumps([{"vendor": "nvidia", "name": "cuda", "result": result, "message": ""}])
    state = {"terminated": {"exitCode": 0, "message": report}}
    pod = {
        "metadata": {"name": "pod", "uid": "uid"},
        "spec": {"nodeName": "node"},
        "status": {"phase": "Succeeded", "containerStatuses": [{"name": "validate", "state": state}]},
    }

    def answer(method, path, *_):
        if "gpuclasses" in path or (method == "PATCH" and not may_patch):
            return 403 if method == "PATCH" else 404, {}, b""
        return 200, {}, json.dumps(pod).encode()

    async def load():
        return ClientConfig(host=f"http://127.0.0.1:{server.server_port}")

    async def run_smoke():
        async with aclosing(await Client.from_loader(load, 30)) as client:
            return await smoke.validate_class(client, NVIDIA, "default", "image", 5)

    with Responder(answer) as server:
        found = asyncio.run(run_smoke())
    sent = [(path, body) for method, path, body in server.requests if method == "PATCH"]
    assert len(sent) == patches
    for path, body in sent:
        assert path.startswith("/api/v1/nodes/node?")
        assert b"gpuyard.dev/validate" in body
    assert found.found_problem == (result == "failed")
    assert ("now validates node" in str(found.parts)) == told
