"""Puts one NoSchedule taint on a Node, or lifts it."""

from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE


async def set_taint(
    client: Client, name: str, key: str, *, wanted: bool, metadata: Json | None = None
) -> None:
    """`metadata` goes in the same patch. The list is replaced whole, so another writer means a new look."""
    while node := await client.get_or_none(path := NODE.path(name=name)):
        taints = [own for own in node["spec"].get("taints", ()) if own["key"] != key]
        taints += [{"key": key, "effect": "NoSchedule"}] * wanted
        seen = {"resourceVersion": node["metadata"]["resourceVersion"]}
        try:
            await client.patch(
                path, {"metadata": (metadata or {}) | seen, "spec": {"taints": taints or None}}
            )
            return
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
