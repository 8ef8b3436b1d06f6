"""What `kubectl gpu smoke --class` leaves behind for `status` to find, and when `--gpu` refuses."""

import asyncio
import json
from contextlib import aclosing

import pytest

from e2e.sandbox.names import NVIDIA
from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.commands import smoke
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.domain.physicalgpu_status import from_status
from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from tests.samples import SAMPLES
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


@pytest.mark.parametrize(
    ("condition", "error", "patches"),
    [
        ({"type": "HardwareHealthy", "status": "False", "reason": "Lost"}, "because it is lost", 0),
        ({"type": "InUse", "status": "True", "reason": "Held"}, "is still in use", 0),
        ({"type": "Cordoned", "status": "True", "reason": "Cordoned"}, "may not patch the Node node", 1),
    ],
)
def test_a_gpu_that_cannot_be_tested_gets_an_error_that_says_why(condition, error, patches):
    body = json.loads((SAMPLES / "resources/physicalgpus.json").read_text())
    body["status"]["conditions"] = [condition]

    async def load():
        return ClientConfig(host=f"http://127.0.0.1:{server.server_port}")

    async def run_smoke():
        async with aclosing(await Client.from_loader(load, 30)) as client:
            await smoke.validate_gpus(client, [PhysicalGpu("node", from_status(body["status"]), body)], 0)

    with Responder(lambda *_: (403, {}, b"")) as server, pytest.raises(GpuyardError, match=error):
        asyncio.run(run_smoke())
    assert len(server.requests) == patches
