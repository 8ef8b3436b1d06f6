"""The controller's one HTTP client for the agents."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import aiohttp

from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.workloads.pods import AGENT_PORT
from gpuyard.domain import journal
from gpuyard.domain.text import url_host
from gpuyard.inventory.history import journal_page
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError, error_from_response, translate_errors
from gpuyard.kube.kinds import SERVICE_ACCOUNT

LARGE_PAGE_BYTES = 2**16

_TOKEN_SECONDS = 3600
_CONNECT_SECONDS = 5
# A new leader wants a token for every node at once, and its Lease needs a connection too.
_TOKEN_REQUESTS = asyncio.Semaphore(4)


@dataclass(frozen=True)
class AgentAddress:
    host: str
    port: int


class AgentClient:
    """Talks to the agent of one node, with a token that only this agent accepts."""

    def __init__(
        self, client: Client, session: aiohttp.ClientSession, namespace: str, node: str, address: AgentAddress
    ) -> None:
        self.address = address
        self._client = client
        self._session = session
        self._account_path = SERVICE_ACCOUNT.path(namespace, CONTROLLER_NAME)
        self._node = node
        self._url = f"http://{url_host(address.host)}:{address.port}"
        self._token = ""
        self._token_renewal = asyncio.Lock()
        self._consumers_turn = asyncio.Lock()

    @asynccontextmanager
    async def read_journal(
        self,
        journal_id: str,
        after: int,
        wait: int,
        large_pages: asyncio.Semaphore,
        clock: Callable[[], float],
    ) -> AsyncIterator[bytes]:
        """Yield the journal's next page. The agent may take `wait` seconds to see whether there is news.

        A large page counts against `large_pages` until the caller's block ends.
        """
        async with AsyncExitStack() as stack:
            query = {"id": journal_id, "after": str(after), "wait": str(wait)}
            yield await self._get(
                journal.PATH, query, wait, lambda: stack.enter_async_context(large_pages), clock
            )

    async def consumers(self, vendor: str) -> bytes:
        """Ask which pods have the node's GPUs and, with `vendor`, which processes have that vendor's open."""
        async with self._consumers_turn:  # An agent reviews one token at a time.
            return await self._get(journal.CONSUMERS_PATH, {"vendor": vendor} if vendor else {})

    async def readings(self) -> bytes:
        """Ask for the GPUs' present load, memory use, temperature and power."""
        return await self._get(journal.READINGS_PATH, {})

    async def _get(
        self,
        path: str,
        query: Mapping[str, str],
        wait: int = 0,
        before_large_read: Callable[[], Awaitable[None]] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> bytes:
        """A token is kept until it is refused, since the agent asks the API server about each new one."""
        send = partial(self._send, path, query, wait, before_large_read, clock)
        token = self._token
        if token:
            try:
                return await send(token)
            except ApiError as error:
                if error.status != HTTPStatus.UNAUTHORIZED:
                    raise
        async with self._token_renewal:
            if self._token == token:  # Otherwise another request has just renewed it.
                self._token = await self._request_token()
        return await send(self._token)

    async def _send(
        self,
        path: str,
        query: Mapping[str, str],
        wait: int,
        before_large_read: Callable[[], Awaitable[None]] | None,
        clock: Callable[[], float] | None,
        token: str,
    ) -> bytes:
        description = f"GET {self._url}{path}"
        seconds = wait + self._client.timeout * 3
        if clock:
            # The agent checks its journal's clock against this time.
            query = {**query, "now": str(round(clock()))}
        with translate_errors(description, seconds, "the agent"):
            async with self._session.get(
                self._url + path,
                params=query,
                headers={"Authorization": f"Bearer {token}"},
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
                allow_redirects=False,
            ) as response:
                length = response.content_length
                if length is None or length > journal_page.MAX_BYTES:
                    problem = f"the answer is not of a known length under {journal_page.MAX_BYTES} bytes"
                    raise ApiError(None, f"{description}: {problem}")
                if response.status != HTTPStatus.OK:
                    raise await error_from_response(description, response)
                if before_large_read and length > LARGE_PAGE_BYTES:
                    await before_large_read()
                return await response.read()

    async def _request_token(self) -> str:
        """The token is good for this one agent only, since it crosses the pod network in the clear."""
        spec = {"audiences": [journal.audience(self._node)], "expirationSeconds": _TOKEN_SECONDS}
        async with _TOKEN_REQUESTS:
            answer = await self._client.create(f"{self._account_path}/token", {"spec": spec})
        return str(answer["status"]["token"])


class AgentClients:
    """Finds each node's agent, and keeps one client for it."""

    def __init__(self, client: Client, cache: ClusterCache, namespace: str) -> None:
        self._client = client
        self._cache = cache
        self._namespace = namespace
        self._session: aiohttp.ClientSession | None = None
        self._agents: dict[str, AgentClient] = {}
        self._pods_by_node = cache.agent_pods.add_index(lambda pod: [pod.node] if pod.address else [])
        cache.nodes.on_view(self._forget_if_deleted)

    def get(self, node: str) -> AgentClient | None:
        """Return None if the node has no agent. The client is another object once the agent has moved."""
        address = self._address(node)
        if address is None:
            return None
        if node not in self._agents or self._agents[node].address != address:
            if self._session is None:
                connector = aiohttp.TCPConnector(limit=0)
                self._session = aiohttp.ClientSession(connector=connector, auto_decompress=False)
            self._agents[node] = AgentClient(self._client, self._session, self._namespace, node, address)
        return self._agents[node]

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _address(self, name: str) -> AgentAddress | None:
        """Each host is one that the kubelet has reported, so an agent cannot send us anywhere else."""
        node = self._cache.nodes.get(name)
        # An agent that runs on the host, and not in a pod, notes its port on its PhysicalGPUs.
        host_ports = [gpu.host_port for gpu in self._cache.gpus_of(name) if gpu.host_port]
        if node and node.address and host_ports:
            return AgentAddress(node.address, host_ports[-1])
        pods = self._pods_by_node.get(name, {}).values()
        best = max(pods, key=lambda pod: (not pod.terminating, pod.ready, pod.name), default=None)
        return AgentAddress(best.address, AGENT_PORT) if best and best.address else None

    def _forget_if_deleted(self, node: NodeView) -> None:
        if self._cache.nodes.get(node.name) is None:
            self._agents.pop(node.name, None)
