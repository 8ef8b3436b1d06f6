"""Asks a container registry anonymously whether it has an image."""

import re
import ssl
from http import HTTPStatus
from typing import Any

import httpx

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
            grant = (await _request("GET", challenge.pop("realm"), seconds, params=challenge)).json()
            token = grant.get("token") or grant["access_token"]
            response = await _request("HEAD", url, seconds, headers={"Authorization": f"Bearer {token}"})
    except (httpx.HTTPError, httpx.InvalidURL, GpuyardError, ValueError, KeyError, TypeError):
        return None
    if response.is_success:
        return True
    return False if response.status_code == HTTPStatus.NOT_FOUND else None


async def _request(method: str, url: str, seconds: float, **options: Any) -> httpx.Response:
    # The proxy is chosen for each URL, as a registry and its token service may be on different sides of it.
    proxy = proxies.from_environment(url)
    async with httpx.AsyncClient(
        timeout=seconds,
        headers={"Accept": ", ".join(_MANIFEST_TYPES)},
        verify=relax_to_go_verification(ssl.create_default_context()),
        proxy=proxy.url if proxy else None,
        trust_env=False,
    ) as client:
        return await client.request(method, url, **options)
