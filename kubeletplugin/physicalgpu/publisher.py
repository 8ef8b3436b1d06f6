"""Keeps the node's PhysicalGPUs equal to its slots."""

import logging
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus

from gpuyard.api.health import CLEAR_FAULTS_ANNOTATION
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import AGENT_FIELD_MANAGER, NODE_KEY, ManagementState, object_name
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import PHYSICAL_GPU
from gpuyard.kube.watch import Watch
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.node_watch import owner_reference
from gpuyard.kubeletplugin.physicalgpu import desired
from gpuyard.kubeletplugin.state import NodeState, PhysicalGpuLabels, StateStore
from gpuyard.vendors.hardware.host import Host

log = logging.getLogger(__name__)

# A partition is made in several steps, and each would rewrite every object while its pod waits.
_GATHER_SECONDS = 0.25


class PhysicalGpuPublisher:
    """As with slices, the watch only wakes us. A cluster without the CRD is no error."""

    def __init__(
        self,
        host: Host,
        node: StateStore,
        client: Client,
        hardware: Mapping[str, VendorHardware],
        monitor: HealthMonitor,
    ) -> None:
        self._monitor = monitor
        self._machine = host.machine()
        self._node = node
        self._client = client
        self._hardware = {own.profile.vendor: own for own in hardware.values()}
        self._dialects = {vendor: own.profile for vendor, own in self._hardware.items()}
        self._query = {"fieldSelector": f"status.nodeInfo.nodeName={node.name}"}
        self._watch = Watch(client, PHYSICAL_GPU.path(), self._query)
        self._seen: dict[str, Json] = {}
        self.loop = ControlLoop("physical GPUs", self._publish, None, longest_wait=client.timeout * 3)
        self.labels_loop = ControlLoop("GPU labels", self._read, None, longest_wait=client.timeout)
        self.watch_loop = ControlLoop(
            "physical GPU watch", self._follow, 0, longest_wait=self._watch.longest_wait
        )
        node.subscribe(partial(self.loop.trigger_after, _GATHER_SECONDS), self._view)
        # No partition changes which cards there are, so that news need not wait.
        node.subscribe(self.loop.trigger, lambda state: [(gpu.uuid, gpu.serial) for gpu in state.whole_gpus])
        node.subscribe(self.labels_loop.trigger, lambda state: state.is_leader)

    async def close(self) -> None:
        await self._watch.close()

    def _view(self, state: NodeState) -> object:
        used = desired.addresses_in_use(state, self._dialects)
        covering = [state.cordons_on(gpu) for gpu in state.whole_gpus]
        cordons = state.cordons is None, covering, any(covering) and state.published
        dialects = self._dialects.values()
        held = [
            variants.parts_in_use(state, self._dialects[gpu.vendor], gpu)
            for gpu in state.whole_gpus
            if gpu.partitions
        ]
        shapes = (
            state.layouts is None,
            state.physical_gpus is None,
            list(map(state.allows, state.whole_gpus)),
            state.partition_failures,
            state.reset_failures,
            [variants.desired_layouts(state, d) for d in dialects],
            held,
        )
        known = (
            state.is_leader,
            state.capability_warnings,
            state.uid,
            state.mode,
            state.external_allocations is None,
        )
        return known, state.gpus, state.faults, cordons, shapes, used

    async def _follow(self) -> None:
        try:
            if await self._watch.advance():
                self.loop.trigger_after(_GATHER_SECONDS)
                if not (self._watch.changed and self._is_known(self._watch.changed)):
                    self.labels_loop.trigger()
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self._watch.forget()
            self.watch_loop.requeue_after(self._watch.longest_wait)

    def _is_known(self, item: Json) -> bool:
        address, entry = _entry(item)
        return (self._node.state.physical_gpus or {}).get(address) == entry

    async def _read(self) -> None:
        """Apart from the writing, which may fail without costing any pod its GPU."""
        if self._node.state.is_leader:
            listing = await self._client.list_or_none(PHYSICAL_GPU.path(), self._query)
            self._node.update(physical_gpus=dict(map(_entry, listing or ())))

    async def _publish(self) -> None:
        state = self._node.state
        if not (
            state.is_leader
            and state.uid
            and state.scanned
            and None not in (state.cordons, state.layouts, state.physical_gpus)
        ):
            return
        listing = await self._client.list_or_none(PHYSICAL_GPU.path(), self._query)
        stored = {item["metadata"]["name"]: item for item in listing or ()}
        if listing is not None:
            await self._forget_deleted(stored)
        self._seen = stored
        if listing is None:
            return
        for gpu in self._node.state.whole_gpus:
            annotations = (
                stored.get(object_name(self._node.name, gpu.address), {})
                .get("metadata", {})
                .get("annotations", {})
            )
            self._monitor.clear_faults(
                gpu.address, annotations.get(CLEAR_FAULTS_ANNOTATION, "").replace(",", " ").split()
            )
        wanted = desired.desired_physical_gpus(
            self._node.name, self._machine, self._node.state, self._dialects, stored
        )
        for name in stored.keys() - wanted.keys():
            await self._client.delete(PHYSICAL_GPU.path(name=name), {"uid": stored[name]["metadata"]["uid"]})
        for name, part in wanted.items():
            await self._apply(name, part, stored.get(name))

    async def _apply(self, name: str, part: desired.DesiredPhysicalGpu, stored: Json | None) -> None:
        path = PHYSICAL_GPU.path(name=name)
        head = {"apiVersion": PHYSICAL_GPU.api_version, "kind": PHYSICAL_GPU.name, "metadata": {"name": name}}
        if not stored and (labels := self._node.state.custom_labels.get(part.status["pciInfo"]["address"])):
            # Applying them would make them the agent's, and its next apply would remove them.
            metadata: Json = {"name": name, "labels": labels, "annotations": {NODE_KEY: self._node.name}}
            await self._create(head | {"metadata": metadata, "spec": {}})
        if not (stored and desired.has_metadata(stored, part) and _owner(stored) == self._node.state.uid):
            owners = [await owner_reference(self._client, self._node.name)]
            metadata = {"name": name, "ownerReferences": owners, **part.metadata}
            if stored:  # If it has gone since the listing, this must not make it anew without its labels.
                metadata["uid"] = stored["metadata"]["uid"]
            await self._client.apply(path, head | {"metadata": metadata, "spec": {}}, AGENT_FIELD_MANAGER)
        if not (stored and desired.has_status(stored, part)):
            await self._client.apply(f"{path}/status", head | {"status": part.status}, AGENT_FIELD_MANAGER)

    async def _create(self, body: Json) -> None:
        try:
            await self._client.create(PHYSICAL_GPU.path(), body)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:  # An object is not listed until it has a status.
                raise

    async def _forget_deleted(self, stored: Mapping[str, Json]) -> None:
        """Deleting the object of a card that has gone says that the slot is meant to be empty."""
        for gpu in self._node.state.whole_gpus:
            name = object_name(self._node.name, gpu.address)
            if not gpu.on_bus and name in self._seen and name not in stored:  # noqa: SIM102
                # It may instead have gone with its Node.
                if _owner(self._seen[name]) == (await owner_reference(self._client, self._node.name))["uid"]:
                    log.info("forgetting the empty slot %s, as its PhysicalGPU was deleted", gpu.address)
                    self._hardware[gpu.vendor].forget(gpu.address)


def _entry(item: Json) -> tuple[str, PhysicalGpuLabels]:
    status = item.get("status", {})
    orphaned = status.get("driverBinding", {}).get("managementState") == ManagementState.ORPHANED
    return status.get("pciInfo", {}).get("address", ""), PhysicalGpuLabels(
        item["metadata"].get("labels", {}), orphaned
    )


def _owner(item: Json) -> str | None:
    return next((o["uid"] for o in item["metadata"].get("ownerReferences", ()) if o["kind"] == "Node"), None)
