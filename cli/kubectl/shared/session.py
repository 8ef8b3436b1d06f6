"""One command's connection to the cluster and to the controller, set up from the common flags."""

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
    all_namespaces: bool = False
    controller_namespace: str | None = None
    local_port: int | None = None
    _client: Client | None = None

    def __post_init__(self) -> None:
        self.kubeconfig = self.kubeconfig or credentials.home_kubeconfig()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._client:
            await self._client.aclose()
            if isinstance(error, ApiError):
                raise GpuyardError(_explain_api_error(error, self._client)) from None

    async def client(self) -> Client:
        """Connect on first use. With --local-port, some commands need no cluster at all."""
        if not self._client:
            load = partial(credentials.load, self.kubeconfig, self.context)
            self._client = await Client.from_loader(load, self.api_timeout)
        return self._client

    def effective_namespace(self) -> str:
        """Return the namespace of -n, or else that of the kubeconfig's context."""
        return self.namespace or credentials.namespace(self.kubeconfig, self.context)

    def namespace_filter(self) -> str | None:
        """Return the namespace of -n, if any. The context's namespace does not narrow a fleet-wide report."""
        return None if self.all_namespaces else self.namespace

    async def query_controller(self, path: str, **parameters: object) -> Json:
        """GET a path of the controller's history server. Parameters that are None are left out."""
        query = {key: str(value) for key, value in parameters.items() if value is not None}
        if self.local_port:
            return await controller_client.query_local(self.local_port, path, query, self.api_timeout)
        return await controller_client.query_leader(
            await self.client(), self.controller_namespace, path, query
        )

    def report(self, text: str) -> None:
        """Print a line at once. It goes to standard error if a program reads standard output."""
        print(printable(text), file=sys.stdout if self.output.is_for_people else sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        print(printable(f"warning: {text}"), file=sys.stderr, flush=True)

    def report_waiting(self, text: str) -> None:
        print(printable(f"waiting: {text}"), file=sys.stderr, flush=True)


def _explain_api_error(error: ApiError, client: Client) -> str:
    """Reword the errors that a user can do something about."""
    if error.unreachable:
        address = client.server.rpartition("@")[2]  # The URL may have a password.
        return f"cannot reach the cluster at {address}{describe_proxy(client.proxy)}: {error.server_message}"
    if error.status == HTTPStatus.UNAUTHORIZED:
        return "the cluster has refused your credentials; log in again"
    # RBAC, admission and quota all answer 403 Forbidden. Only the message shows that a role would help.
    lacks_role = " cannot " in error.server_message and " cannot impersonate " not in error.server_message
    if error.status == HTTPStatus.FORBIDDEN and lacks_role:
        roles = "gpuyard-tenant, gpuyard-on-call or gpuyard-maintainer"
        return f"{error.server_message}; ask for the ClusterRole {roles}"
    return str(error)
