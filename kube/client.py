"""The client for the API server.

It sends plain JSON over the `kubernetes` package's transport, whose generated API classes would cost 80 MiB.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, Generic, Self, overload
from urllib.parse import quote, urlencode

import aiohttp
from kubernetes.aio.client.rest import RESTClientObject
from multidict import CIMultiDict

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.kube import credentials, proxies, throttling
from gpuyard.kube.credentials import ClientConfig
from gpuyard.kube.errors import API_SERVER, ApiError, error_from_response, translate_errors
from gpuyard.kube.objects import ObjectMeta, ObjectT, ObjectT_co
from gpuyard.kube.proxies import Proxy
from gpuyard.kube.tls import relax_to_go_verification

Query = Mapping[str, str | int]
Body = Mapping[str, Any]
ParseJson = Callable[[bytes], Any]
Loader = Callable[[], Awaitable[ClientConfig]]
_Send = Callable[[Mapping[str, str]], Awaitable[aiohttp.ClientResponse]]

_NAME = "gpuyard"
_JSON = "application/json"
_METADATA = f"{_JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_TABLE = f"{_JSON};as=Table;g=meta.k8s.io;v=v1"
_PAGE_SIZE = 500
_MAX_CONCURRENT_REQUESTS = 16


class ResourcePath(str, Generic[ObjectT_co]):
    """A URL path that tells the type checker which kind of object the server has there."""


def path_segment(name: str) -> str:
    """Return the name quoted so that it stays one segment of a path, whatever it holds."""
    if not name.strip("."):
        raise GpuyardError(f"{name!r} is not the name of an object")
    return quote(name, safe="")


def label_selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


class Client:
    """Every call has a deadline on our side: a half-open connection never times out by itself."""

    def __init__(self, load: Loader, configuration: ClientConfig, timeout: float, peer: str) -> None:
        self.timeout = timeout
        self._load = load
        self._peer = peer
        self._configuration = configuration
        self.proxy = _proxy(configuration, peer)
        configuration.proxy = self.proxy.url if self.proxy else None
        self._session_settings: dict[str, Any] = {
            "trust_env": False,  # aiohttp's own reading of NO_PROXY knows no ranges.
            "cookie_jar": aiohttp.DummyCookieJar(),
        }
        configuration.client_session_kwargs = self._session_settings
        # Each watch keeps a connection, so the pool has no limit, and a semaphore limits other requests.
        configuration.connection_pool_maxsize = 0
        self._concurrent_requests = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        try:
            self._transport = RESTClientObject(configuration)
        except OSError as error:
            raise GpuyardError(f"cannot load the certificates for {configuration.host}: {error}") from None
        relax_to_go_verification(self._transport.ssl_context)

    @classmethod
    async def connect(cls, kubeconfig: str | None, timeout: float) -> Self:  # noqa: ASYNC109
        return await cls.from_loader(partial(credentials.load, kubeconfig), timeout)

    @classmethod
    async def from_loader(cls, load: Loader, timeout: float, peer: str = API_SERVER) -> Self:  # noqa: ASYNC109
        """`load` is called again whenever its credentials are refused."""
        return cls(load, await load(), timeout, peer)

    @property
    def server(self) -> str:
        return str(self._configuration.host)

    def describe(self, method: str, path: str) -> str:
        """Return the words by which an error names a request."""
        return f"{method} {path}{proxies.describe_proxy(self.proxy)}"

    async def aclose(self) -> None:
        await self._transport.close()

    @overload
    async def get(self, path: ResourcePath[ObjectT], query: Query | None = None) -> ObjectT: ...
    @overload
    async def get(self, path: str, query: Query | None = None) -> Any: ...
    async def get(self, path: str, query: Query | None = None) -> Any:
        return await self._call("GET", path, query)

    @overload
    async def get_or_none(
        self, path: ResourcePath[ObjectT], query: Query | None = None
    ) -> ObjectT | None: ...
    @overload
    async def get_or_none(self, path: str, query: Query | None = None) -> Any: ...
    async def get_or_none(self, path: str, query: Query | None = None) -> Any:
        """Return None if there is no such object, or no such kind."""
        with _ignore_not_found():
            return await self.get(path, query)
        return None

    async def list_or_none(
        self, path: ResourcePath[ObjectT], query: Query | None = None
    ) -> list[ObjectT] | None:
        """Return a whole collection, or None if the cluster does not serve it."""
        pages = self.list_pages(path, {**(query or {}), "limit": _PAGE_SIZE}, self.timeout)
        with _ignore_not_found():
            return [item async for page in pages for item in page["items"]]
        return None

    async def list_metadata(self, path: str, query: Query) -> list[ObjectMeta]:
        """Return the metadata of each object in a collection. The server does not even send the rest."""
        found = []
        async for page in self.list_pages(
            path, {**query, "limit": _PAGE_SIZE}, self.timeout, accept=_METADATA
        ):
            for item in page["items"] or ():
                item["metadata"].pop("managedFields", None)
                found.append(item["metadata"])
        return found

    async def list_pages(
        self, path: str, query: Query, seconds: float, parse_json: ParseJson = json.loads, accept: str = _JSON
    ) -> AsyncIterator[Json]:
        """Yield each page of a listing. `seconds` is the deadline for one page."""
        while True:
            async with self._limited_request(
                "GET", path, query, None, {"Accept": accept}, seconds
            ) as response:
                page = _parse(await response.read(), "metadata", parse_json)
            yield page
            token = page["metadata"].get("continue")
            if not token:
                return
            query = {**query, "continue": token}

    async def list_table(self, path: str, query: Query | None = None) -> list[Json] | None:
        """Return the rows of `kubectl get -o wide` by column name, or None if the kind is not served."""
        query = {**(query or {}), "includeObject": "None"}
        with _ignore_not_found():
            table = await self._call("GET", path, query, headers={"Accept": _TABLE})
            columns = [column["name"] for column in table["columnDefinitions"]]
            return [dict(zip(columns, row["cells"], strict=False)) for row in table["rows"] or ()]
        return None

    async def serves(self, api_version: str, plural: str) -> bool:
        """Return whether API discovery lists the resource. It confirms a 404, which a proxy may also send."""
        if "/" not in api_version:
            return True
        async with self._limited_request("GET", "/apis", None, None, {}, self.timeout) as response:
            groups = json.loads(await response.read()).get("groups", ())
        if not any(
            version["groupVersion"] == api_version for group in groups for version in group["versions"]
        ):
            return False
        async with self._limited_request(
            "GET", f"/apis/{api_version}", None, None, {}, self.timeout
        ) as response:
            resources = json.loads(await response.read()).get("resources", ())
        return any(resource["name"] == plural for resource in resources)

    async def get_text(self, path: str, limit: int) -> str:
        """Return the first `limit` bytes of an answer that is not an object, such as a pod's log."""
        async with self._limited_request(
            "GET", path, None, None, {"Accept": "*/*"}, self.timeout
        ) as response:
            return (await response.read())[:limit].decode(errors="replace")

    @overload
    async def create(self, path: ResourcePath[ObjectT], body: Body, *, dry_run: bool = False) -> ObjectT: ...
    @overload
    async def create(self, path: str, body: Body, *, dry_run: bool = False) -> Any: ...
    async def create(self, path: str, body: Body, *, dry_run: bool = False) -> Any:
        return await self._call("POST", path, {"dryRun": "All"} if dry_run else None, body)

    @overload
    async def replace(self, path: ResourcePath[ObjectT], body: Body) -> ObjectT: ...
    @overload
    async def replace(self, path: str, body: Body) -> Any: ...
    async def replace(self, path: str, body: Body) -> Any:
        return await self._call("PUT", path, body=body)

    @overload
    async def patch(self, path: ResourcePath[ObjectT], body: Body, manager: str = _NAME) -> ObjectT: ...
    @overload
    async def patch(self, path: str, body: Body, manager: str = _NAME) -> Any: ...
    async def patch(self, path: str, body: Body, manager: str = _NAME) -> Any:
        """Send `body` as a JSON merge patch."""
        headers = {"Content-Type": "application/merge-patch+json"}
        return await self._call("PATCH", path, {"fieldManager": manager}, body, headers)

    async def apply(self, path: str, body: Body, manager: str) -> None:
        """Apply `body` on the server's side, and take over any of its fields that another manager has."""
        query = {"fieldManager": manager, "force": "true", "includeObject": "None"}
        # The answer is not used, and a table is the shortest that can be asked for.
        headers = {"Content-Type": "application/apply-patch+yaml", "Accept": f"{_TABLE},{_JSON}"}
        await self._call("PATCH", path, query, body, headers)

    async def delete(self, path: str, metadata: Body) -> None:
        """Delete the object if it still has the UID and version in `metadata`. It may have gone already."""
        preconditions = {key: metadata[key] for key in ("uid", "resourceVersion") if key in metadata}
        with _ignore_not_found():
            await self._call(
                "DELETE", path, body={"preconditions": preconditions, "propagationPolicy": "Background"}
            )

    async def watch(
        self, path: str, query: Query, seconds: float, parse_json: ParseJson = json.loads
    ) -> AsyncGenerator[Json | None]:
        """Yield None once the server has accepted the watch, and then each event."""
        async with AsyncExitStack() as stack:
            # A watch may be silent for long, but a server that is alive accepts it at once.
            with translate_errors(self.describe("GET", path), self.timeout, self._peer):
                async with asyncio.timeout(self.timeout):
                    response = await stack.enter_async_context(
                        self._request("GET", path, query, None, {}, seconds)
                    )
            yield None
            async for line in response.content:
                yield _parse(line, "object", parse_json)

    def session(
        self,
        *middlewares: aiohttp.ClientMiddlewareType,
        trace_configs: list[aiohttp.TraceConfig] | None = None,
    ) -> aiohttp.ClientSession:
        """Return a session with our credentials, proxy and retries, for WebSockets and for kopf."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._transport.ssl_context),
            middlewares=(*middlewares, self._authenticated),
            headers={"User-Agent": _NAME},
            trace_configs=trace_configs,
            proxy=self._transport.proxy,
            **self._session_settings,
        )

    async def _call(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: Body | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Json:
        async with self._limited_request(method, path, query, body, headers or {}, self.timeout) as response:
            return _parse(await response.read(), "metadata")

    @asynccontextmanager
    async def _limited_request(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: Body | None,
        headers: Mapping[str, str],
        seconds: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Wait for a turn and send the request, both within `seconds`. Watches take no turns."""
        with translate_errors(self.describe(method, path), seconds, self._peer):
            async with (
                asyncio.timeout(seconds),
                self._concurrent_requests,
                self._request(method, path, query, body, headers, seconds) as response,
            ):
                yield response

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: Body | None,
        headers: Mapping[str, str],
        seconds: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._configuration.host + path + (f"?{urlencode(query)}" if query else "")
        description = self.describe(method, path)
        deadline = time.monotonic() + seconds

        async def send(credentials: Mapping[str, str]) -> aiohttp.ClientResponse:
            remaining = deadline - time.monotonic()
            if remaining <= 0:  # aiohttp would take that for no limit.
                raise TimeoutError
            timeout = aiohttp.ClientTimeout(total=remaining, connect=self.timeout)
            all_headers = CIMultiDict(
                {"Accept": _JSON, "Content-Type": _JSON, "User-Agent": _NAME, **headers}
            )
            all_headers.extend(credentials)
            answer = await self._transport.request(method, url, all_headers, body, _request_timeout=timeout)
            response: aiohttp.ClientResponse = answer.response
            return response

        with translate_errors(description, seconds, self._peer):
            async with await self._with_retries(send) as response:
                if not response.ok:
                    raise await error_from_response(description, response)
                yield response

    async def _authenticated(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        async def send(credentials: Mapping[str, str]) -> aiohttp.ClientResponse:
            request.headers.update(credentials)
            request.server_hostname = self._configuration.tls_server_name
            return await handler(request)

        return await self._with_retries(send)

    async def _with_retries(self, send: _Send) -> aiohttp.ClientResponse:
        return await throttling.with_retries(partial(self._with_credentials, send), self.timeout)

    async def _with_credentials(self, send: _Send) -> aiohttp.ClientResponse:
        response = await send(await self._credentials())
        if response.status != HTTPStatus.UNAUTHORIZED:
            return response
        response.close()  # A connection keeps the certificate that it began with.
        await self._reload_credentials()
        return await send(await self._credentials())

    async def _credentials(self) -> CIMultiDict[str]:
        headers = CIMultiDict(self._configuration.impersonation)
        if token := await self._configuration.get_api_key_with_prefix("BearerToken"):
            headers["Authorization"] = token.strip()
        return headers

    async def _reload_credentials(self) -> None:
        """Load the credentials again, since a token or a certificate was probably rotated."""
        try:
            async with asyncio.timeout(self.timeout):
                self._configuration = await self._load()
        except GpuyardError as error:
            raise ApiError(HTTPStatus.UNAUTHORIZED, f"our credentials were refused, and {error}") from None
        if self._configuration.cert_file:
            self._transport.ssl_context.load_cert_chain(
                self._configuration.cert_file, self._configuration.key_file
            )


def _proxy(configuration: ClientConfig, peer: str) -> Proxy | None:
    if configuration.proxy:
        return Proxy.parse(str(configuration.proxy), "the kubeconfig's proxy-url")
    # The only other peer is the node's own kubelet. A proxy must not see its token, whatever NO_PROXY says.
    return proxies.from_environment(configuration.host) if peer == API_SERVER else None


@contextmanager
def _ignore_not_found() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


def _parse(body: bytes, key: str, parse_json: ParseJson = json.loads) -> Json:
    """Return the JSON object, which must have `key`: a proxy's login page can come with the status 200."""
    document = parse_json(body)
    if not (isinstance(document, dict) and isinstance(document.get(key), dict)):
        raise ValueError("the answer is not the API server's")
    return document
