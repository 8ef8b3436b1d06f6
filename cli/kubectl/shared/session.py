"""One run's way to the cluster and to the controller, by the flags that all subcommands share."""

import sys
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Self

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared import controller_client
from gpuyard.cli.kubectl.shared.output import Output
from gpuyard.domain.text import printable
from gpuyard.kube import credentials
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.proxies import describe_proxy


@dataclass
class Session:
    kubeconfig: str | None
    context: str | None
    api_timeout: float
    output: Output = Output.TABLE
    namespace: str | None = None
    everywhere: bool = False
    home: str | None = None
    local_port: int | None = None
    _client: Client | None = None

    def __post_init__(self) -> None:
        self.kubeconfig = self.kubeconfig or credentials.home_kubeconfig()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._client:
            await self._client.aclose()
            if isinstance(error, ApiError):
                raise GpuyardError(_plainly(error, self._client)) from None

    async def client(self) -> Client:
        load = partial(credentials.load, self.kubeconfig, self.context)
        self._client = self._client or await Client.from_loader(load, self.api_timeout)
        return self._client

    def effective_namespace(self) -> str:
        return self.namespace or credentials.namespace(self.kubeconfig, self.context)

    async def ask(self, path: str, **query: object) -> Json:
        request = controller_client.request(
            path, {key: str(value) for key, value in query.items() if value is not None}
        )
        if self.local_port:
            return await controller_client.directly(request, self.local_port, self.api_timeout)
        return await controller_client.forwarded(request, await self.client(), self.home)

    def say(self, text: str) -> None:
        """At once, and where it cannot spoil what a program reads."""
        aside = not self.output.is_for_people or text.startswith(("warning:", "waiting:"))
        print(printable(text), file=sys.stderr if aside else sys.stdout, flush=True)


def _plainly(error: ApiError, client: Client) -> str:
    said = str(error).partition(": ")[2] or str(error)
    if error.status is None and " failed: Cannot connect" in str(error):
        reason = said.rpartition("[")[2].rstrip("]")
        return f"cannot reach the cluster at {client.server.rpartition('@')[2]}{describe_proxy(client.proxy)}: {reason}"
    if error.status == HTTPStatus.UNAUTHORIZED:
        return "the cluster has refused your credentials; log in again"
    if error.status == HTTPStatus.FORBIDDEN and " cannot " in said and " cannot impersonate " not in said:
        return f"{said}; ask for the ClusterRole gpuyard-tenant, gpuyard-on-call or gpuyard-maintainer"
    return str(error)
