"""Keeps the node's ResourceSlices equal to what is on offer."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from http import HTTPStatus

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import RESOURCE_SLICE
from gpuyard.kube.watch import Watch
from gpuyard.kubeletplugin.allocatable.devices import STRAGGLER_SECONDS, allocatable_devices, taints
from gpuyard.kubeletplugin.node_watch import owner_reference
from gpuyard.kubeletplugin.resourceslice.diff import Writes, difference
from gpuyard.kubeletplugin.resourceslice.feature_probe import ALL_FEATURES, FeatureProbe
from gpuyard.kubeletplugin.state import NodeState, PublishedDevice, StateStore
from gpuyard.vendors.profile import VendorProfile

log = logging.getLogger(__name__)

SLICES = RESOURCE_SLICE.path()


class SlicePublisher:
    """The watch only wakes us. Each pass lists afresh, so it never acts on a cache that lags."""

    def __init__(
        self, node: StateStore, client: Client, dialects: Collection[VendorProfile], composer: FeatureProbe
    ) -> None:
        self._composer = composer
        self._node = node
        self._client = client
        self._dialects = dialects
        self._query = {"fieldSelector": f"spec.nodeName={node.name}"}
        self._watch = Watch(client, SLICES, self._query)
        self._last_written: dict[str, tuple[Sequence[Json], set[str]]] = {}
        self.loop = ControlLoop("slices", self._publish, None, longest_wait=client.timeout)
        self.watch_loop = ControlLoop("slice watch", self._follow, 0, longest_wait=self._watch.longest_wait)
        node.subscribe(self.loop.trigger, self._view)

    async def close(self) -> None:
        await self._watch.close()

    def _view(self, state: NodeState) -> object:
        offers = [_devices_to_publish(state, dialect) for dialect in self._dialects]
        marks = [taints(state, gpu) for gpus in state.gpus.values() for gpu in gpus]
        return state.is_leader, state.mode, offers, marks, state.faults, self._composer.view(state)

    async def _follow(self) -> None:
        try:
            if await self._watch.advance():
                self.loop.trigger()
        except ApiError as error:
            self._unless_dra_is_needless(error)
            self.watch_loop.requeue_after(self._watch.longest_wait)

    def _unless_dra_is_needless(self, error: ApiError) -> None:
        if error.status != HTTPStatus.NOT_FOUND:
            raise error
        if self._node.state.mode in (Mode.DRA, None):
            raise GpuyardError(
                f"the cluster does not serve /apis/{RESOURCE_SLICE.api_version}; use the mode dp, or turn DRA on"
            )

    async def _list(self) -> list[Json]:
        try:
            return list((await self._client.get(SLICES, self._query))["items"])
        except ApiError as error:
            self._unless_dra_is_needless(error)
            return []

    async def _publish(self) -> None:
        if not (self._node.state.is_leader and self._node.state.mode):
            return
        listing, failures = await self._list(), []
        self._node.update(drivers_with_slices={item["spec"]["driver"] for item in listing})
        withdrawn = False
        for dialect in self._dialects:
            if (gpus := _devices_to_publish(self._node.state, dialect)) is None:
                continue
            mode = self._node.state.mode_of(dialect.vendor)
            stored = [item for item in listing if item["spec"]["driver"] == dialect.driver]
            if mode is Mode.NONE:
                stored = [i for i in stored if MANAGED_BY.items() <= i["metadata"].get("labels", {}).items()]
            if gpus:  # Before they exist, or a change of mode meanwhile could miss them.
                self._node.update(
                    drivers_with_slices={*(self._node.state.drivers_with_slices or ()), dialect.driver}
                )
            withdrawn |= mode is Mode.DP and bool(stored)
            try:
                wanted, offers = await self._composer.supported_slices(dialect, gpus)
                if (before := self._node.state.published.get(dialect.vendor)) is not None:
                    self._note(dialect, before | offers)  # A write that fails may still have been made.
                await self._sync(dialect.driver, wanted, stored)
                self._note(dialect, offers)
            except GpuyardError as error:
                failures.append(f"cannot publish {dialect.driver}: {error}")
        if failures:
            raise GpuyardError("; ".join(failures))
        if withdrawn:
            await asyncio.sleep(STRAGGLER_SECONDS)
            self.loop.trigger()

    def _note(self, dialect: VendorProfile, offers: frozenset[PublishedDevice]) -> None:
        self._node.update(published={**self._node.state.published, dialect.vendor: offers})

    async def _sync(self, driver: str, wanted: Sequence[Json], stored: Sequence[Json]) -> None:
        writes = difference(wanted, stored)
        # The server may drop or change fields. Writing the same again would only loop.
        if writes == Writes() or self._last_written.get(driver) == (wanted, _versions(stored)):
            return
        owner = (
            {"ownerReferences": [await owner_reference(self._client, self._node.name)]} if writes.put else {}
        )
        for item in writes.delete:
            await self._client.delete(f"{SLICES}/{item['metadata']['name']}", item["metadata"])
        written = [await self._put(item | {"metadata": item["metadata"] | owner}) for item in writes.put]
        self._last_written[driver] = wanted, _versions(written)
        devices = [device["name"] for item in wanted for device in item["spec"].get("devices", ())]
        log.info(
            "published", extra={"driver": driver, "devices": list(dict.fromkeys(map(gpu_name_of, devices)))}
        )

    async def _put(self, item: Json) -> Json:
        if "resourceVersion" in item["metadata"]:
            return await self._client.replace(f"{SLICES}/{item['metadata']['name']}", item)
        return await self._client.create(SLICES, item)


def _devices_to_publish(state: NodeState, dialect: VendorProfile) -> Sequence[Gpu] | None:
    """With a rival on the node, even the slices that we made are now the rival's."""
    gpus = allocatable_devices(state, dialect, Mode.DRA, ALL_FEATURES, tainted=True)
    return gpus if dialect.driver in (state.served_drivers if gpus else state.uncontested_drivers) else None


def _versions(items: Sequence[Json]) -> set[str]:
    return {item["metadata"]["resourceVersion"] for item in items}
