"""Listing DeviceTaintRules, whose API version differs between clusters."""

import asyncio
import json
from contextlib import aclosing

import pytest

from gpuyard.kube import taint_rules
from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from tests.support.http_servers import Responder

TAINT = {"key": "repair", "effect": "NoSchedule"}


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("served", ["v1", "v1beta2", "v1alpha3", None])
def test_rules_are_read_in_the_version_that_the_server_has(served, allowed):
    """As the real server does, this one refuses a caller before it looks whether it has the kind."""
    effects = {"keeps-off": "NoExecute", "informs": "None"}
    items = [{"metadata": {"name": n}, "spec": {"taint": TAINT | {"effect": e}}} for n, e in effects.items()]

    def answer(method, path, *_):
        if path == "/apis":
            versions = [
                {"groupVersion": f"resource.k8s.io/{version}"} for version in ("v1", served) if version
            ]
            return 200, {}, json.dumps({"groups": [{"versions": versions}]}).encode()
        version, _, resource = path.removeprefix("/apis/resource.k8s.io/").partition("/")
        if resource and not allowed:
            return 403, {}, b""
        if version != served:
            return (200, {}, b'{"resources": []}') if (version, resource) == ("v1", "") else (404, {}, b"")
        body = {"metadata": {}, "items": items} if resource else {"resources": [{"name": "devicetaintrules"}]}
        return 200, {}, json.dumps(body).encode()

    async def load():
        return ClientConfig(host=f"http://127.0.0.1:{server.server_port}")

    async def read():
        async with aclosing(await Client.from_loader(load, 30)) as client:
            return await taint_rules.list_taint_rules(client)

    with Responder(answer) as server:
        listing = asyncio.run(read())
    assert (listing.kind and listing.kind.version) == served
    assert listing.forbidden == (bool(served) and not allowed)
    assert [rule.name for rule in listing.rules] == (["keeps-off"] if served and allowed else [])
