"""Writes each PhysicalGPU's phase, and each node's labels."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from http import HTTPStatus

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import CONTROLLER_FIELD_MANAGER
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.nodelabels import desired
from gpuyard.controller.physicalgpu import status as phases
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE, PHYSICAL_GPU

log = logging.getLogger(__name__)

_Settle = Callable[[str, list[PhysicalGpuView], PolicySpec], Awaitable[None]]

_WRITERS = 8
_WAITING_SECONDS = 30
# The API server notes who wrote a label only on an object for which it already has such a note.
_FIRST_MANAGER = {
    "manager": CONTROLLER_FIELD_MANAGER,
    "operation": "Update",
    "apiVersion": "v1",
    "fieldsType": "FieldsV1",
    "fieldsV1": {},
}


class PhysicalGpuReconciler:
    def __init__(self, client: Client, observer: ClusterCache, resync: float) -> None:
        self.spec: PolicySpec | None = None
        self.loop = ControlLoop("labels", self._pass, resync, longest_wait=client.timeout)
        self._client = client
        self._observer = observer
        self._lock = asyncio.Lock()
        self._due: set[str] = set()
        """The nodes to look at. With thousands of GPUs, a pass skips the rest."""
        observer.nodes.on_view(lambda node: self._note(node.name))
        observer.physical_gpus.on_view(lambda slot: self._note(slot.node))
        observer.claims.on_view(lambda claim: self._note(*(pool for _, pool, _ in claim.devices)))

    def follow(self, spec: PolicySpec | None) -> None:
        self.spec, self._due = spec, set()
        self._note(*self._observer.nodes_by_name, *self._observer.gpus_by_node)
        self.loop.trigger()

    def _note(self, *nodes: str) -> None:
        self._due.update(nodes if self.spec else ())

    async def clear(self, spec: PolicySpec) -> None:
        """Once the agents have gone."""
        self.spec = None
        async with self._lock:
            await self._client.delete(PHYSICAL_GPU.path(), {})
            for body in await self._client.list_or_none(NODE.path()) or ():
                await self._patch(body, partial(desired.label_changes, slots=(), spec=spec, leaving=True))

    async def _pass(self) -> None:
        observer = self._observer
        async with self._lock:
            if not ((spec := self.spec) and observer.physical_gpus.sync_count and observer.nodes.sync_count):
                return
            due, self._due, failures = sorted(self._due), set(), dict[str, str]()

            async def writer(names: Iterator[str], settle: _Settle) -> None:
                for name in names:
                    try:
                        await settle(name, list(observer.gpus_by_node.get(name, {}).values()), spec)
                    except ApiError as error:
                        self._note(name)
                        failures.setdefault(name, f"{name}: {error}")
                    self.loop.report_progress()

            # Every label first: pods wait for those, and each one that lands wakes a pass over the fleet.
            for names, settle in ((iter(due), self._label), (iter(due), self._judge)):
                await asyncio.gather(*(writer(names, settle) for _ in range(_WRITERS)))
        if failures:
            more = f"; and {len(failures) - 1} more nodes" * (len(failures) > 1)
            raise GpuyardError(min(failures.values()) + more)

    async def _label(self, name: str, slots: list[PhysicalGpuView], spec: PolicySpec) -> None:
        needed = partial(desired.label_changes, slots=slots, spec=spec)
        # What we have seen may lag behind our own last patch.
        if (node := self._observer.node(name)) and needed(node):  # noqa: SIM102
            if body := await self._client.get_or_none(NODE.path(name=name)):
                await self._patch(body, needed)

    async def _judge(self, name: str, slots: list[PhysicalGpuView], spec: PolicySpec) -> None:
        grace = spec.dra.orphan_after_seconds
        for slot in slots:
            claimed = slot.is_among(self._observer.claimed_gpus)
            status = phases.status(slot, time.time(), claimed=claimed, orphan_after=grace)
            if not phases.is_written(slot, status):
                await self._apply(slot.name, status)
            if phases.is_waiting(status):
                self._note(name)
                self.loop.trigger_after(min(grace, _WAITING_SECONDS))

    async def _patch(self, body: Json, needed: Callable[[NodeView], desired.LabelChanges]) -> None:
        if changes := needed(node := NodeView.from_object(body)):
            metadata: Json = {"labels": changes}
            if not body["metadata"].get("managedFields"):
                metadata["managedFields"] = [_FIRST_MANAGER]
            await self._client.patch(
                NODE.path(name=node.name), {"metadata": metadata}, CONTROLLER_FIELD_MANAGER
            )
            log.info("labelled", extra={"node": node.name, "changes": len(changes)})

    async def _apply(self, name: str, status: Json) -> None:
        body = {"apiVersion": PHYSICAL_GPU.api_version, "kind": PHYSICAL_GPU.name, "metadata": {"name": name}}
        try:
            await self._client.apply(
                f"{PHYSICAL_GPU.path(name=name)}/status", body | {"status": status}, CONTROLLER_FIELD_MANAGER
            )
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
