"""Asks a registry, as nobody, whether it has an image."""

import re
import ssl
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import httpx

from gpuyard.api.errors import GpuyardError
from gpuyard.kube import proxies
from gpuyard.kube.tls import relax_to_go_verification

_MANIFESTS = ", ".join(
    f"application/vnd.{name}+json"
    for name in (
        "oci.image.index.v1",
        "oci.image.manifest.v1",
        "docker.distribution.manifest.list.v2",
        "docker.distribution.manifest.v2",
    )
)


async def has_image(image: str, seconds: float) -> bool | None:
    """None if that cannot be told, as where it needs a password."""
    if not (match := re.fullmatch(r"([^/]*[.:][^/]*|localhost)/([^:@]+)[:@](.+)", image)):
        return None
    local = re.fullmatch(r"(localhost|127\.0\.0\.1)(:[0-9]+)?", match[1])
    url = f"{'http' if local else 'https'}://{match[1]}/v2/{match[2]}/manifests/{match[3]}"
    with suppress(httpx.HTTPError, httpx.InvalidURL, GpuyardError, ValueError, KeyError, TypeError):
        answer = await _request("HEAD", url, seconds)
        if challenge := dict(re.findall(r'(\w+)="([^"]*)"', answer.headers.get("WWW-Authenticate", ""))):
            granted = (await _request("GET", challenge.pop("realm"), seconds, params=challenge)).json()
            token = granted.get("token") or granted["access_token"]
            answer = await _request("HEAD", url, seconds, headers={"Authorization": f"Bearer {token}"})
        return answer.is_success or (False if answer.status_code == HTTPStatus.NOT_FOUND else None)
    return None


async def _request(method: str, url: str, seconds: float, **options: Any) -> httpx.Response:
    """The registry and its token service may be on different sides of a proxy."""
    proxy = proxies.from_environment(url)
    async with httpx.AsyncClient(
        timeout=seconds,
        headers={"Accept": _MANIFESTS},
        verify=relax_to_go_verification(ssl.create_default_context()),
        proxy=proxy.url if proxy else None,
        trust_env=False,
    ) as client:
        return await client.request(method, url, **options)
