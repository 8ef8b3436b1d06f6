"""Queries the controller's history server.

The server listens only on its pod's loopback, so the way in is a port-forward, which Kubernetes RBAC guards.
"""

import asyncio
import json
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress
from http import HTTPStatus
from urllib.parse import urlencode

import aiohttp

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import CLUSTER_POLICY, LEASE
from gpuyard.kube.streams import PodStreams

_MAX_RESPONSE_MIB = 64
_DEFAULT_NAMESPACE = "gpuyard"


async def query_local(port: int, path: str, query: Mapping[str, str], seconds: float) -> Json:
    """Query a controller that runs on this machine."""
    try:
        return await _get(aiohttp.ClientSession(f"http://127.0.0.1:{port}"), path, query, seconds)
    except aiohttp.ClientConnectorError:
        raise GpuyardError(f"no controller listens on port {port} of this machine") from None


async def query_leader(client: Client, namespace: str | None, path: str, query: Mapping[str, str]) -> Json:
    """Query the controller replica that holds the leader's Lease, through a port-forward."""
    namespace = namespace or await find_controller_namespace(client)
    try:
        pod = PodStreams(client, namespace, await _leader_pod_name(client, namespace))
        return await _get(pod.forward(history.PORT), path, query, client.timeout)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise GpuyardError("the controller's leading pod has gone; try again in a moment") from None
        if error.status == HTTPStatus.FORBIDDEN:
            raise GpuyardError(
                f"you may not read the history; ask for the Role {namespace}/gpuyard-history-reader"
            ) from None
        raise


async def find_controller_namespace(client: Client) -> str:
    """Return the namespace in a ClusterPolicy's status, or else the chart's usual one."""
    with suppress(ApiError):  # The history reader's Role does not allow listing policies.
        for policy in await client.list_or_none(CLUSTER_POLICY.path()) or ():
            if namespace := policy.get("status", {}).get("namespace"):
                return str(namespace)
    return _DEFAULT_NAMESPACE


async def _leader_pod_name(client: Client, namespace: str) -> str:
    lease = await client.get_or_none(LEASE.path(namespace, history.CONTROLLER_NAME))
    identity = lease and lease.get("spec", {}).get("holderIdentity")
    if not identity:
        raise GpuyardError(
            f"no controller is running in the namespace {namespace}; is gpuyard installed? "
            "If it is in another namespace, set --controller-namespace"
        )
    # The identity is the pod's name, an underscore and a random suffix.
    return str(identity).rpartition("_")[0]


async def _get(
    connection: AbstractAsyncContextManager[aiohttp.ClientSession],
    path: str,
    query: Mapping[str, str],
    seconds: float,
) -> Json:
    # An argument may have bytes that are not UTF-8, which aiohttp would drop from a query.
    url = f"{path}?{urlencode(query, errors='replace')}"
    try:
        async with (
            asyncio.timeout(seconds),
            connection as session,
            # aiohttp's default limit of five minutes would undercut a longer --api-timeout.
            session.get(url, allow_redirects=False, timeout=aiohttp.ClientTimeout()) as response,
        ):
            body = await _read_limited(response)
        if response.status != HTTPStatus.OK:
            raise GpuyardError(body.decode(errors="replace"))
        return dict(json.loads(body))
    except TimeoutError:
        raise GpuyardError(
            f"the controller gave no answer within {seconds:g} s; raise --api-timeout to wait longer"
        ) from None
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientError, ValueError):
        raise GpuyardError("the controller's answer broke off; try again") from None


async def _read_limited(response: aiohttp.ClientResponse) -> bytearray:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _MAX_RESPONSE_MIB * 2**20:
            raise GpuyardError(
                f"the controller's answer is larger than {_MAX_RESPONSE_MIB} MiB; ask about a shorter period"
            )
    return body
