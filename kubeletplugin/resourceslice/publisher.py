"""Keeps the node's ResourceSlices equal to its allocatable devices."""

import asyncio
import logging
from collections.abc import Collection, Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.informer import Informer
from gpuyard.kube.kinds import RESOURCE_SLICE
from gpuyard.kube.objects import ResourceSlice
from gpuyard.kube.store import Store
from gpuyard.kubeletplugin.allocatable.devices import STRAGGLER_SECONDS, taints
from gpuyard.kubeletplugin.node_watch import owner_reference
from gpuyard.kubeletplugin.resourceslice.devices import slice_devices
from gpuyard.kubeletplugin.resourceslice.diff import Writes, difference
from gpuyard.kubeletplugin.resourceslice.feature_probe import ALL_FEATURES, FeatureProbe
from gpuyard.kubeletplugin.state import NodeState, PublishedDevice, StateStore
from gpuyard.vendors.profile import VendorProfile

log = logging.getLogger(__name__)


class SlicePublisher:
    """The informer only triggers a reconcile. Each reconcile lists the slices, so it sees no stale cache."""

    def __init__(
        self, store: StateStore, client: Client, profiles: Collection[VendorProfile], probe: FeatureProbe
    ) -> None:
        self._probe = probe
        self._store = store
        self._client = client
        self._profiles = profiles
        self._selector = f"spec.nodeName={store.name}"
        self._last_written: dict[str, tuple[Sequence[Json], set[str]]] = {}
        """By driver, the slices that were last wanted, and the resource versions that writing them gave."""
        self.loop = ControlLoop("slices", self._reconcile, None, longest_wait=client.timeout)
        versions = Store(_resource_version, self.loop.trigger)
        self._informer = Informer("slice watch", client, RESOURCE_SLICE, versions, fields=self._selector)
        self.watch_loop = self._informer.loop
        store.subscribe(self.loop.trigger, self._inputs)

    def _inputs(self, state: NodeState) -> object:
        devices = [_devices_to_publish(state, profile) for profile in self._profiles]
        gpu_taints = [taints(state, gpu) for gpus in state.gpus.values() for gpu in gpus]
        health = (gpu_taints, state.faults, state.card_faults, set(state.warnings))
        return state.is_leader, state.mode, devices, health, self._probe.view(state)

    async def _reconcile(self) -> None:
        if not (self._store.state.is_leader and self._store.state.mode):
            if self._store.state.mode is Mode.DRA and self._informer.served is False:
                # This raises, and so fails readiness. An update to the mode `dra` then leaves the old agent
                # and its device plugin running.
                await self._list()
            return
        listing = await self._list()
        self._store.update(drivers_with_slices={item["spec"]["driver"] for item in listing})
        failures = []
        withdrawn_for_plugin = False
        for profile in self._profiles:
            gpus = _devices_to_publish(self._store.state, profile)
            if gpus is None:
                continue
            mode = self._store.state.mode_of(profile.vendor)
            stored = [item for item in listing if item["spec"]["driver"] == profile.driver]
            if mode is Mode.NONE:
                stored = [item for item in stored if _is_ours(item)]
            if mode is Mode.DP and stored:
                withdrawn_for_plugin = True
            try:
                await self._publish(profile, gpus, stored)
            except GpuyardError as error:
                failures.append(f"cannot publish {profile.driver}: {error}")
        if failures:
            raise GpuyardError("; ".join(failures))
        if withdrawn_for_plugin:  # The next listing shows that they are gone, which starts the device plugin.
            await asyncio.sleep(STRAGGLER_SECONDS)
            self.loop.trigger()

    async def _list(self) -> list[ResourceSlice]:
        listing = await self._client.list_or_none(RESOURCE_SLICE.path(), {"fieldSelector": self._selector})
        if listing is None and self._store.state.mode is Mode.DRA:
            api = f"/apis/{RESOURCE_SLICE.api_version}"
            raise GpuyardError(f"the cluster does not serve {api}; use the mode dp, or turn DRA on")
        return listing or []

    async def _publish(
        self, profile: VendorProfile, gpus: Sequence[Gpu], stored: Sequence[ResourceSlice]
    ) -> None:
        if gpus:  # This is noted before the slices exist, or a change of mode meanwhile could miss them.
            known_drivers = self._store.state.drivers_with_slices or ()
            self._store.update(drivers_with_slices={*known_drivers, profile.driver})
        wanted, devices = await self._probe.supported_slices(profile, gpus)
        before = self._store.state.published.get(profile.vendor)
        if before is not None:
            self._set_published(profile, before | devices)  # A write that fails may still have been made.
        await self._write(profile.driver, wanted, stored)
        self._set_published(profile, devices)

    def _set_published(self, profile: VendorProfile, devices: frozenset[PublishedDevice]) -> None:
        self._store.update(published={**self._store.state.published, profile.vendor: devices})

    async def _write(self, driver: str, wanted: Sequence[Json], stored: Sequence[ResourceSlice]) -> None:
        writes = difference(wanted, stored)
        stored_versions = set(map(_resource_version, stored))
        # The server may drop or change fields. Writing the same slices again would then loop for ever.
        if writes == Writes() or self._last_written.get(driver) == (wanted, stored_versions):
            return
        owners = [await owner_reference(self._client, self._store.name)] if writes.put else []
        for old in writes.delete:
            await self._client.delete(RESOURCE_SLICE.path(name=old["metadata"]["name"]), old["metadata"])
        written_versions = set()
        for item in writes.put:
            written = await self._put(item | {"metadata": item["metadata"] | {"ownerReferences": owners}})
            written_versions.add(_resource_version(written))
        self._last_written[driver] = wanted, written_versions
        names = [device["name"] for item in wanted for device in item["spec"].get("devices", ())]
        log.info(
            "published", extra={"driver": driver, "devices": list(dict.fromkeys(map(gpu_name_of, names)))}
        )

    async def _put(self, item: Json) -> ResourceSlice:
        if "resourceVersion" in item["metadata"]:
            return await self._client.replace(RESOURCE_SLICE.path(name=item["metadata"]["name"]), item)
        return await self._client.create(RESOURCE_SLICE.path(), item)


def _devices_to_publish(state: NodeState, profile: VendorProfile) -> Sequence[Gpu] | None:
    """Return None to leave the slices alone. If another plugin serves the driver name, they are its own."""
    gpus = slice_devices(state, profile, ALL_FEATURES)
    writable_drivers = state.served_drivers if gpus else state.uncontested_drivers
    return gpus if profile.driver in writable_drivers else None


def _is_ours(item: ResourceSlice) -> bool:
    return MANAGED_BY.items() <= item["metadata"].get("labels", {}).items()


def _resource_version(item: ResourceSlice) -> str:
    return item["metadata"]["resourceVersion"]
