"""Reads one agent's journal, and asks it who has its GPUs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp

from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.controller.cache.views import AgentPod, NodeView
from gpuyard.controller.workloads.pods import AGENT_PORT
from gpuyard.domain import journal
from gpuyard.domain.text import url_host
from gpuyard.inventory.history import journal_page
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError, error_from_response, translate_errors
from gpuyard.kube.kinds import SERVICE_ACCOUNT

_TOKEN_SECONDS = 3600
_CONNECT_SECONDS = 5
LARGE_BYTES = 2**16
# A new leader wants a token for every node at once, and its Lease needs a connection too.
_MINTING = asyncio.Semaphore(4)


@dataclass(frozen=True)
class AgentAddress:
    host: str
    port: int


def addresses(
    nodes: Mapping[str, NodeView], ports: Iterable[tuple[str, int | None]], pods: Iterable[AgentPod]
) -> dict[str, AgentAddress]:
    """By node. `ports` are those of agents on their hosts.

    The hosts are the kubelet's word, so an agent cannot send us anywhere else.
    """
    found = {
        pod.node: AgentAddress(pod.address, AGENT_PORT)
        for pod in sorted(pods, key=lambda pod: (not pod.terminating, pod.ready, pod.name))
        if pod.node and pod.address
    }
    for name, port in ports:
        if port and (node := nodes.get(name)) and node.address:
            found[name] = AgentAddress(node.address, port)
    return found


class AgentClient:
    def __init__(
        self, client: Client, session: aiohttp.ClientSession, namespace: str, node: str, address: AgentAddress
    ) -> None:
        self._client = client
        self._session = session
        self._account = SERVICE_ACCOUNT.path(namespace, CONTROLLER_NAME)
        self._node = node
        self._url = f"http://{url_host(address.host)}:{address.port}"
        self._token = ""

    @asynccontextmanager
    async def read_journal(
        self, id_: str, after: int, wait: int, large: asyncio.Semaphore, clock: Callable[[], float]
    ) -> AsyncIterator[bytes]:
        """A large page has a place in `large` until the caller is done with it."""
        async with AsyncExitStack() as place:
            query = {"id": id_, "after": str(after), "wait": str(wait)}
            yield await self._get(journal.PATH, query, wait, lambda: place.enter_async_context(large), clock)

    async def consumers(self, vendor: str) -> bytes:
        return await self._get(journal.CONSUMERS_PATH, {"vendor": vendor} if vendor else {}, 0)

    async def readings(self) -> bytes:
        return await self._get(journal.READINGS_PATH, {}, 0)

    async def _get(
        self,
        path: str,
        query: Mapping[str, str],
        wait: int,
        make_room: Callable[[], Awaitable[None]] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> bytes:
        """A token is kept until it is refused, since the agent asks the API server about each new one."""
        if self._token:
            try:
                return await self._attempt(path, query, wait, make_room, clock)
            except ApiError as error:
                if error.status != HTTPStatus.UNAUTHORIZED:
                    raise
        self._token = await self._new_token()
        return await self._attempt(path, query, wait, make_room, clock)

    async def _attempt(
        self,
        path: str,
        query: Mapping[str, str],
        wait: int,
        make_room: Callable[[], Awaitable[None]] | None,
        clock: Callable[[], float] | None,
    ) -> bytes:
        what, headers = f"GET {self._url}{path}", {"Authorization": f"Bearer {self._token}"}
        timeout = aiohttp.ClientTimeout(total=wait + self._client.timeout * 3, sock_connect=_CONNECT_SECONDS)
        with translate_errors(what, timeout.total or 0, "the agent"):
            # The agent checks its journal's clock against this time.
            params = {**query, "now": str(round(clock()))} if clock else query
            request = self._session.get(
                self._url + path, params=params, headers=headers, timeout=timeout, allow_redirects=False
            )
            async with request as response:
                if response.content_length is None or response.content_length > journal_page.MAX_BYTES:
                    raise ApiError(
                        None, f"{what}: the answer is not of a known length under {journal_page.MAX_BYTES}"
                    )
                if response.status != HTTPStatus.OK:
                    raise await error_from_response(what, response)
                if make_room and response.content_length > LARGE_BYTES:
                    await make_room()
                return await response.read()

    async def _new_token(self) -> str:
        """Good for this one journal only, since it crosses the pod network in the clear."""
        spec = {"audiences": [journal.audience(self._node)], "expirationSeconds": _TOKEN_SECONDS}
        async with _MINTING:
            return str(
                (await self._client.create(f"{self._account}/token", {"spec": spec}))["status"]["token"]
            )
