"""Asking a registry for an image, against a stand-in that wants an anonymous token."""

import asyncio

import pytest

from gpuyard.cli.kubectl.shared.image_registry import has_image
from tests.support.http_servers import Responder


@pytest.mark.parametrize(("status", "found"), [(200, True), (404, False), (403, None)])
def test_the_registrys_answer_to_a_token_decides(status, found):
    def answer(method, path, headers, body):
        if path == "/token?scope=pull":
            return 200, {}, b'{"token": "anonymous"}'
        if headers.get("Authorization") == "Bearer anonymous" and path == "/v2/nvidia/driver/manifests/580":
            return status, {}, b""
        return 401, {"WWW-Authenticate": f'Bearer realm="http://{registry}/token",scope="pull"'}, b""

    with Responder(answer) as server:
        registry = f"127.0.0.1:{server.server_port}"
        assert asyncio.run(has_image(f"{registry}/nvidia/driver:580", 30)) is found
