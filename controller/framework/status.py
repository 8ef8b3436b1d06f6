"""Writes the status of a resource that is known from a watch."""

from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import Kind


async def write_status(client: Client, kind: Kind, item: Json, status: Json) -> bool:
    """Returns whether it wrote. If the object has changed meanwhile, the watch brings that."""
    if status == item.get("status"):
        return False
    body = {"metadata": {"resourceVersion": item["metadata"]["resourceVersion"]}, "status": status}
    try:
        await client.patch(f"{kind.path(name=item['metadata']['name'])}/status", body)
    except ApiError as error:
        if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            raise
        return False
    return True
