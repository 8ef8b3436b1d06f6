"""Creates, updates and deletes the node's PhysicalGPUs, and reads back what users have written on them."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus

from gpuyard.api.health import CLEAR_FAULTS_ANNOTATION, RESET_FAULTS_ANNOTATION
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import AGENT_FIELD_MANAGER, NODE_KEY, ManagementState, object_name
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.informer import Informer
from gpuyard.kube.kinds import PHYSICAL_GPU
from gpuyard.kube.objects import GenericObject
from gpuyard.kube.store import Store
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.node_watch import owner_reference
from gpuyard.kubeletplugin.physicalgpu.desired import (
    DesiredPhysicalGpu,
    desired_physical_gpus,
    has_metadata,
    has_status,
)
from gpuyard.kubeletplugin.state import PhysicalGpuLabels, StateStore
from gpuyard.vendors.hardware.host import Host

log = logging.getLogger(__name__)

# A partition is made in several steps, and each would otherwise rewrite every object while its pod waits.
_DEBOUNCE_SECONDS = 0.25

_ByName = Mapping[str, GenericObject]


class PhysicalGpuPublisher:
    """The publisher does nothing in a cluster without the PhysicalGPU CRD, which is no error."""

    def __init__(
        self,
        host: Host,
        store: StateStore,
        client: Client,
        hardware: Mapping[str, VendorHardware],
        monitor: HealthMonitor,
    ) -> None:
        self._monitor = monitor
        self._machine = host.machine()
        self._store = store
        self._client = client
        self._hardware = {vendor.profile.vendor: vendor for vendor in hardware.values()}
        self._profiles = {name: vendor.profile for name, vendor in self._hardware.items()}
        self._field_selector = f"status.nodeInfo.nodeName={store.name}"
        self._last_seen: _ByName = {}
        self.loop = ControlLoop("physical GPUs", self._reconcile, None, longest_wait=client.timeout * 3)
        trigger_soon = partial(self.loop.trigger_after, _DEBOUNCE_SECONDS)
        self._cache = Store[GenericObject, GenericObject](
            _without_managed_fields, self._read_labels, trigger_soon
        )
        self.informer = Informer("GPU labels", client, PHYSICAL_GPU, self._cache, fields=self._field_selector)
        """Pods wait for this, since a label can exclude a GPU. They do not wait for `loop`, which writes."""
        # A reconcile with nothing to write makes no request, so every change of the state can trigger one.
        store.subscribe(trigger_soon)
        # Partitioning does not change which GPUs there are, so a change of those need not wait.
        store.subscribe(self.loop.trigger, lambda state: [(gpu.uuid, gpu.serial) for gpu in state.whole_gpus])
        store.subscribe(self._read_labels_soon, lambda state: state.is_leader)

    def _read_labels_soon(self) -> None:
        """A subscriber must not update the state from inside the update that calls it."""
        asyncio.get_running_loop().call_soon(self._read_labels)

    def _read_labels(self) -> None:
        if self._store.state.is_leader and self._cache.has_synced:
            self._store.update(physical_gpus={_address(item): _labels(item) for item in self._cache.values()})

    async def _reconcile(self) -> None:
        if not self.informer.served:
            self._last_seen = {}  # The objects went with their CRD, so no user has emptied a slot.
            return
        state = self._store.state
        has_read_inputs = None not in (state.card_faults, state.cordons, state.layouts, state.physical_gpus)
        if not (state.is_leader and state.uid and state.scanned and has_read_inputs):
            return
        cached = {item["metadata"]["name"]: item for item in self._cache.values()}
        self._clear_requested_faults(cached)
        if self._is_up_to_date(cached):
            self._last_seen = cached
            return
        # The cache may lag our own last write, so what is written rests on a fresh listing.
        listed = await self._client.list_or_none(PHYSICAL_GPU.path(), {"fieldSelector": self._field_selector})
        if listed is None:
            self._last_seen = {}
            return
        existing = {item["metadata"]["name"]: item for item in listed}
        await self._forget_emptied_slots(existing)
        self._last_seen = existing
        wanted = self._desired(existing)
        for name in existing.keys() - wanted.keys():
            await self._client.delete(
                PHYSICAL_GPU.path(name=name), {"uid": existing[name]["metadata"]["uid"]}
            )
        for name, desired in wanted.items():
            await self._apply(name, desired, existing.get(name))

    def _desired(self, existing: _ByName) -> dict[str, DesiredPhysicalGpu]:
        return desired_physical_gpus(
            self._store.name, self._machine, self._store.state, self._profiles, existing
        )

    def _is_up_to_date(self, existing: _ByName) -> bool:
        wanted = self._desired(existing)
        return wanted.keys() == existing.keys() and all(
            self._has_metadata(existing[name], desired) and has_status(existing[name], desired)
            for name, desired in wanted.items()
        )

    def _has_metadata(self, item: GenericObject, desired: DesiredPhysicalGpu) -> bool:
        return has_metadata(item, desired) and _node_uid(item) == self._store.state.uid

    def _clear_requested_faults(self, existing: _ByName) -> None:
        for gpu in self._store.state.whole_gpus:
            item = existing.get(object_name(self._store.name, gpu.address))
            if item:
                self._monitor.clear_faults(gpu.address, _fault_ids(item, CLEAR_FAULTS_ANNOTATION))
                # While the driver is released, the monitor still has its last scan from before the reset.
                if gpu.responsive:
                    self._monitor.end_faults_after_reset(
                        gpu.address, _fault_ids(item, RESET_FAULTS_ANNOTATION)
                    )

    async def _apply(self, name: str, desired: DesiredPhysicalGpu, existing: GenericObject | None) -> None:
        path = PHYSICAL_GPU.path(name=name)
        type_meta = {"apiVersion": PHYSICAL_GPU.api_version, "kind": PHYSICAL_GPU.name}
        custom_labels = self._store.state.custom_labels.get(desired.status["pciInfo"]["address"])
        if custom_labels and not existing:
            # Applying the users' labels would make them the agent's, and its next apply would remove them.
            metadata: Json = {
                "name": name,
                "labels": custom_labels,
                "annotations": {NODE_KEY: self._store.name},
            }
            await self._create({**type_meta, "metadata": metadata, "spec": {}})
        if not (existing and self._has_metadata(existing, desired)):
            owners = [await owner_reference(self._client, self._store.name)]
            metadata = {"name": name, "ownerReferences": owners, **desired.metadata}
            if existing:
                # If the object has gone since the listing, this must not recreate it without its labels.
                metadata["uid"] = existing["metadata"]["uid"]
            await self._client.apply(
                path, {**type_meta, "metadata": metadata, "spec": {}}, AGENT_FIELD_MANAGER
            )
        if not (existing and has_status(existing, desired)):
            body = {**type_meta, "metadata": {"name": name}, "status": desired.status}
            await self._client.apply(f"{path}/status", body, AGENT_FIELD_MANAGER)

    async def _create(self, body: Json) -> None:
        try:
            await self._client.create(PHYSICAL_GPU.path(), body)
        except ApiError as error:
            # The object may exist without being listed, because the field selector needs its status.
            if error.status != HTTPStatus.CONFLICT:
                raise

    async def _forget_emptied_slots(self, existing: _ByName) -> None:
        """A user who deletes the PhysicalGPU of a missing GPU says that its slot is meant to be empty."""
        for gpu in self._store.state.whole_gpus:
            name = object_name(self._store.name, gpu.address)
            if gpu.on_bus or name in existing or name not in self._last_seen:
                continue
            # The object may instead have been garbage-collected with an earlier Node of this name.
            node = await owner_reference(self._client, self._store.name)
            if _node_uid(self._last_seen[name]) == node["uid"]:
                log.info("forgetting the empty slot %s, as its PhysicalGPU was deleted", gpu.address)
                self._hardware[gpu.vendor].forget(gpu.address)


def _without_managed_fields(item: GenericObject) -> GenericObject:
    item["metadata"].pop("managedFields", None)
    return item


def _address(item: GenericObject) -> str:
    return str(item.get("status", {}).get("pciInfo", {}).get("address", ""))


def _labels(item: GenericObject) -> PhysicalGpuLabels:
    management_state = item.get("status", {}).get("driverBinding", {}).get("managementState")
    return PhysicalGpuLabels(item["metadata"].get("labels", {}), management_state == ManagementState.ORPHANED)


def _node_uid(item: GenericObject) -> str | None:
    owners = item["metadata"].get("ownerReferences", ())
    return next((owner["uid"] for owner in owners if owner["kind"] == "Node"), None)


def _fault_ids(item: GenericObject, annotation: str) -> list[str]:
    ids: str = item["metadata"].get("annotations", {}).get(annotation, "")
    return ids.replace(",", " ").split()
