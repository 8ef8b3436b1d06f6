"""Asks a container registry anonymously whether it has an image."""

import json
import re
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp

from gpuyard.api.errors import GpuyardError
from gpuyard.kube import proxies
from gpuyard.kube.tls import relax_to_go_verification

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_IMAGE = re.compile(r"(?P<registry>[^/]*[.:][^/]*|localhost)/(?P<repository>[^:@]+)[:@](?P<reference>.+)")
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1)(:[0-9]+)?")


class _Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


async def has_image(image: str, seconds: float) -> bool | None:
    """Return None if there is no clear answer, as when the registry needs a password or is unreachable."""
    parts = _IMAGE.fullmatch(image)
    if not parts:
        return None
    scheme = "http" if _LOOPBACK.fullmatch(parts["registry"]) else "https"
    url = f"{scheme}://{parts['registry']}/v2/{parts['repository']}/manifests/{parts['reference']}"
    try:
        response = await _request("HEAD", url, seconds)
        challenge = dict(re.findall(r'(\w+)="([^"]*)"', response.headers.get("WWW-Authenticate", "")))
        if challenge:
            grant = json.loads(
                (await _request("GET", challenge.pop("realm"), seconds, params=challenge)).body
            )
            token = grant.get("token") or grant["access_token"]
            response = await _request("HEAD", url, seconds, headers={"Authorization": f"Bearer {token}"})
    except (aiohttp.ClientError, TimeoutError, GpuyardError, ValueError, KeyError, TypeError, AttributeError):
        return None
    if response.status == HTTPStatus.OK:
        return True
    return False if response.status == HTTPStatus.NOT_FOUND else None


async def _request(method: str, url: str, seconds: float, **options: Any) -> _Response:
    # The proxy is chosen for each URL, as a registry and its token service may be on different sides of it.
    proxy = proxies.from_environment(url)
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=relax_to_go_verification(ssl.create_default_context())),
            headers={"Accept": ", ".join(_MANIFEST_TYPES)},
            proxy=proxy.url if proxy else None,
            timeout=aiohttp.ClientTimeout(total=seconds),
        ) as session,
        session.request(method, url, allow_redirects=False, **options) as response,
    ):
        return _Response(response.status, response.headers, await response.read())
