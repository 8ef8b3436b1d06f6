"""Puts one NoSchedule taint on a Node, or lifts it."""

from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE


async def set_taint(
    client: Client, name: str, key: str, *, wanted: bool, metadata: Json | None = None
) -> None:
    """Add or remove the taint, and merge `metadata` into the Node in the same patch."""
    path = NODE.path(name=name)
    # A patch replaces the whole list of taints, so it is built again if another writer came first.
    while node := await client.get_or_none(path):
        taints = [taint for taint in node["spec"].get("taints", ()) if taint["key"] != key]
        if wanted:
            taints.append({"key": key, "effect": "NoSchedule"})
        precondition = {"resourceVersion": node["metadata"]["resourceVersion"]}
        try:
            await client.patch(
                path, {"metadata": (metadata or {}) | precondition, "spec": {"taints": taints or None}}
            )
            return
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
