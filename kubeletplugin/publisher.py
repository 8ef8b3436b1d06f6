"""Keeps the node's ResourceSlices equal to what is on offer."""

import logging
from collections.abc import Collection, Sequence
from http import HTTPStatus

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.client import RESOURCE_API, ApiError, Client, Json, segment
from gpuyard.kube.watch import Watch
from gpuyard.kubeletplugin import slices
from gpuyard.kubeletplugin.chore import Chore
from gpuyard.kubeletplugin.state import Node, offer
from gpuyard.vendors.dialect import Dialect

log = logging.getLogger(__name__)

SLICES = f"{RESOURCE_API}/resourceslices"


class Publisher:
    """The watch only wakes us. Each pass lists afresh, so it never acts on a cache that lags."""

    def __init__(self, node: Node, client: Client, dialects: Collection[Dialect]) -> None:
        self._node = node
        self._client = client
        self._dialects = dialects
        self._query = {"fieldSelector": f"spec.nodeName={node.name}"}
        self._watch = Watch(client, SLICES, self._query)
        self._last_written: dict[str, tuple[Sequence[Json], set[str]]] = {}
        self.chore = Chore("slices", self._publish, None, waits=client.timeout)
        self.watch_chore = Chore("slice watch", self._follow, 0, waits=self._watch.longest_wait)

    async def close(self) -> None:
        await self._watch.close()

    async def _follow(self) -> None:
        if await self._watch.advance():
            self.chore.wake()

    async def _publish(self) -> None:
        if not self._node.state.leading:
            return
        listing = await self._client.get(SLICES, self._query)
        failures = []
        for dialect in self._dialects:
            gpus = offer(self._node.state, dialect)
            # With a rival on the node, even the slices that we made are now the rival's.
            if gpus is None or dialect.driver not in self._node.state.serving:
                continue
            stored = [item for item in listing["items"] if item["spec"]["driver"] == dialect.driver]
            try:
                await self._sync(dialect.driver, slices.desired(self._node.name, dialect, gpus), stored)
            except GpuyardError as error:
                failures.append(f"cannot publish {dialect.driver}: {error}")
        if failures:
            raise GpuyardError("; ".join(failures))

    async def _sync(self, driver: str, wanted: Sequence[Json], stored: Sequence[Json]) -> None:
        writes = slices.difference(wanted, stored)
        # The server may drop or change fields. Writing the same again would only loop.
        if writes == slices.Writes() or self._last_written.get(driver) == (wanted, _versions(stored)):
            return
        owner = {"ownerReferences": [await self._owner()]} if writes.put else {}
        for item in writes.delete:
            await self._client.delete(f"{SLICES}/{item['metadata']['name']}", item["metadata"])
        written = [await self._put(item | {"metadata": item["metadata"] | owner}) for item in writes.put]
        self._last_written[driver] = wanted, _versions(written)
        devices = [device["name"] for item in wanted for device in item["spec"]["devices"]]
        log.info("published", extra={"driver": driver, "devices": devices})

    async def _put(self, item: Json) -> Json:
        if "resourceVersion" in item["metadata"]:
            return await self._client.replace(f"{SLICES}/{item['metadata']['name']}", item)
        return await self._client.create(SLICES, item)

    async def _owner(self) -> Json:
        """Looked up each time: a Node that was made anew has a new UID, and would not keep our slices."""
        try:
            node = await self._client.get(f"/api/v1/nodes/{segment(self._node.name)}")
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise GpuyardError(f"there is no Node named {self._node.name}; check --node-name") from None
            raise
        uid = node["metadata"]["uid"]
        return {"apiVersion": "v1", "kind": "Node", "name": self._node.name, "uid": uid, "controller": True}


def _versions(items: Sequence[Json]) -> set[str]:
    return {item["metadata"]["resourceVersion"] for item in items}
