"""Reads from the API server, where a CRD may be missing or the user may lack a permission."""

from collections.abc import Awaitable
from http import HTTPStatus
from typing import TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.client import Client, Query
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE, Kind
from gpuyard.kube.objects import ObjectT

T = TypeVar("T")


async def list_required(client: Client, kind: Kind[ObjectT], query: Query | None = None) -> list[ObjectT]:
    """List a kind in all namespaces, and fail with advice if the cluster does not serve it."""
    items = await client.list_or_none(kind.path(), query)
    if items is None:
        raise not_installed(kind.name)
    return items


def not_installed(kind_name: str) -> GpuyardError:
    return GpuyardError(f"the cluster has no {kind_name}; is gpuyard installed, and are its CRDs current?")


async def if_allowed(request: Awaitable[T]) -> T | None:
    """Await a request, and return None if the API server forbids it."""
    try:
        return await request
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return None


async def node_statuses(client: Client, selector: str | None) -> dict[str, list[str]]:
    """Return each node's STATUS words from `kubectl get nodes`, such as Ready and SchedulingDisabled."""
    rows = await client.list_table(NODE.path(), {"labelSelector": selector or ""})
    return {row["Name"]: row["Status"].split(",") for row in rows or ()}
