"""Asks a registry, as nobody, whether it has an image."""

import re
from contextlib import suppress
from http import HTTPStatus

import httpx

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
    with suppress(httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError):
        async with httpx.AsyncClient(
            timeout=seconds, headers={"Accept": _MANIFESTS}, trust_env=not local
        ) as client:
            answer = await client.head(url)
            if challenge := dict(re.findall(r'(\w+)="([^"]*)"', answer.headers.get("WWW-Authenticate", ""))):
                granted = (await client.get(challenge.pop("realm"), params=challenge)).json()
                token = granted.get("token") or granted["access_token"]
                answer = await client.head(url, headers={"Authorization": f"Bearer {token}"})
            return answer.is_success or (False if answer.status_code == HTTPStatus.NOT_FOUND else None)
    return None
