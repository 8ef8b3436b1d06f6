"""Plain JSON over the Kubernetes client's transport. Its generated API classes would cost 80 MiB."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import quote, urlencode
from urllib.request import getproxies

import aiohttp
from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import ConfigException

from gpuyard.api.errors import GpuyardError
from gpuyard.kube import credentials

Json = dict[str, Any]
Query = Mapping[str, str | int]

RESOURCE_API = "/apis/resource.k8s.io/v1"


class ApiError(GpuyardError):
    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status
        """None if the server gave no answer."""


def segment(name: str) -> str:
    """A name as one part of a path, whatever it holds."""
    if not name.strip("."):
        raise GpuyardError(f"{name!r} is not the name of an object")
    return quote(name, safe="")


class Client:
    """Every call has a deadline on our side: a half-open connection never times out by itself."""

    def __init__(self, kubeconfig: str | None, configuration: Configuration, timeout: float) -> None:
        self.timeout = timeout
        self._kubeconfig = kubeconfig
        self._configuration = configuration
        # Honouring the environment costs a hop to a thread on every request.
        configuration.client_session_kwargs = {
            "trust_env": bool(getproxies()),
            "cookie_jar": aiohttp.DummyCookieJar(),
        }
        configuration.connection_pool_maxsize = 16
        try:
            self._transport = RESTClientObject(configuration)
        except OSError as error:
            raise GpuyardError(f"cannot load the certificates for {configuration.host}: {error}") from None

    @classmethod
    async def connect(cls, kubeconfig: str | None, timeout: float) -> Self:  # noqa: ASYNC109
        return cls(kubeconfig, await credentials.load(kubeconfig), timeout)

    async def close(self) -> None:
        await self._transport.close()

    async def get(self, path: str, query: Query | None = None) -> Json:
        return await self._call("GET", path, query)

    async def create(self, path: str, body: Json) -> Json:
        return await self._call("POST", path, body=body)

    async def replace(self, path: str, body: Json) -> Json:
        return await self._call("PUT", path, body=body)

    async def delete(self, path: str, metadata: Json) -> None:
        """Only if the object is still the one that `metadata` describes."""
        preconditions = {key: metadata[key] for key in ("uid", "resourceVersion")}
        await self._call("DELETE", path, body={"preconditions": preconditions})

    async def stream(self, path: str, query: Query, seconds: float) -> AsyncGenerator[Json | None]:
        """Yield None once the server has accepted the request, then each JSON line of its answer."""
        async with self._response("GET", path, query, None, seconds) as response:
            yield None
            async for line in response.content:
                yield _object(line, "object")

    async def _call(
        self, method: str, path: str, query: Query | None = None, body: Json | None = None
    ) -> Json:
        async with self._response(method, path, query, body, self.timeout) as response:
            return _object(await response.read(), "metadata")

    @asynccontextmanager
    async def _response(
        self, method: str, path: str, query: Query | None, body: Json | None, seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._configuration.host + path + (f"?{urlencode(query)}" if query else "")
        try:
            response = await self._send(method, url, body, seconds)
            if response.status == HTTPStatus.UNAUTHORIZED:
                response.release()
                await self._reload_credentials()
                response = await self._send(method, url, body, seconds)
            async with response:
                if not response.ok:
                    reason = _message(await response.read())
                    raise ApiError(response.status, f"{method} {path} got {response.status}: {reason}")
                yield response
        except TimeoutError:
            raise ApiError(None, f"{method} {path}: the API server took more than {seconds:g} s") from None
        except aiohttp.ClientResponseError as error:  # Its text would show the request's headers.
            raise ApiError(None, f"{method} {path} failed: {error.message}") from None
        except (aiohttp.ClientError, OSError, ValueError, ConfigException) as error:
            raise ApiError(None, f"{method} {path} failed: {error}") from None

    async def _send(self, method: str, url: str, body: Json | None, seconds: float) -> aiohttp.ClientResponse:
        headers = {"Accept": "application/json", "User-Agent": "gpuyard"}
        if token := await self._configuration.get_api_key_with_prefix("BearerToken"):
            headers["Authorization"] = token.strip()
        timeout = aiohttp.ClientTimeout(total=seconds, connect=self.timeout)
        answer = await self._transport.request(method, url, headers, body, _request_timeout=timeout)
        response: aiohttp.ClientResponse = answer.response
        return response

    async def _reload_credentials(self) -> None:
        """A token or certificate was probably rotated; the client itself rereads only once a minute."""
        try:
            async with asyncio.timeout(self.timeout):
                self._configuration = fresh = await credentials.load(self._kubeconfig)
        except GpuyardError as error:
            raise ApiError(HTTPStatus.UNAUTHORIZED, f"our credentials were refused, and {error}") from None
        if fresh.cert_file:
            self._transport.ssl_context.load_cert_chain(fresh.cert_file, fresh.key_file)


def _object(body: bytes, key: str) -> Json:
    document = json.loads(body)
    if not (isinstance(document, dict) and isinstance(document.get(key), dict)):
        raise ValueError("the answer is not the API server's")
    return document


def _message(body: bytes) -> str:
    """A Status object's message. A proxy or the server's own throttle may answer in plain text."""
    try:
        return str(json.loads(body)["message"])[:2000]
    except (ValueError, KeyError, TypeError):
        return body[:200].decode(errors="replace").strip()
