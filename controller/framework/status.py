"""The one way to write an object's status."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from gpuyard.api.json_types import Json
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import GenericObject


class StatusWriter:
    def __init__(self, client: Client, cache: ClusterCache) -> None:
        self._client = client
        self._cache = cache
        self._pruned: dict[tuple[Kind[Any], str], tuple[str, Json]] = {}
        """For each object whose CRD dropped a part of our last write, its version and what we wrote."""

    async def write(
        self, kind: Kind[GenericObject], item: GenericObject, status: Json, *, raise_conflict: bool = False
    ) -> GenericObject | None:
        """Replace the status of a cached custom resource. Return the object if it had to be written.

        An object that has changed or gone since it was cached is left alone, as its watch event will cause
        another reconcile. A caller that does not watch changes of status sets `raise_conflict`.
        """
        metadata = item["metadata"]
        key = kind, metadata["name"]
        # An older CRD drops the fields that it lacks, and writing them again would not help.
        if status == item.get("status") or self._pruned.get(key) == (metadata["resourceVersion"], status):
            return None
        patch = {
            "metadata": {"resourceVersion": metadata["resourceVersion"]},
            "status": _replacing_patch(item.get("status", {}), status),
        }
        try:
            written: GenericObject = await self._client.patch(
                f"{kind.path(name=metadata['name'])}/status", patch
            )
        except ApiError as error:
            is_conflict = error.status == HTTPStatus.CONFLICT
            if error.status == HTTPStatus.NOT_FOUND or (is_conflict and not raise_conflict):
                return None
            raise
        if written.get("status") == status:
            self._pruned.pop(key, None)
        else:
            self._pruned[key] = written["metadata"]["resourceVersion"], status
        self._cache.record_write(kind, written)
        return written

    async def apply(self, kind: Kind[Any], name: str, status: Mapping[str, Any], manager: str) -> None:
        """Apply our fields of a status that has other writers too, such as a Node's or a PhysicalGPU's."""
        body = {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "metadata": {"name": name},
            "status": status,
        }
        try:
            await self._client.apply(f"{kind.path(name=name)}/status", body, manager)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise


def _replacing_patch(stored: Json, wanted: Json) -> Json:
    """Return the merge patch that turns `stored` into `wanted`. In a merge patch, None removes a key."""
    patch: Json = dict.fromkeys(stored)
    for key, value in wanted.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            patch[key] = _replacing_patch(stored[key], value)
        else:
            patch[key] = value
    return patch
