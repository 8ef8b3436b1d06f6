"""Keeps the GPU labels of each Node current."""

import asyncio
import logging
from collections.abc import Mapping
from http import HTTPStatus

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.api.physicalgpu.names import CONTROLLER_FIELD_MANAGER
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.per_node import PerNodeReconciler
from gpuyard.controller.gpuclass.extended_resource_gate import ExtendedResourceGate
from gpuyard.controller.nodelabels.desired import LabelChanges, label_changes, node_mode
from gpuyard.controller.otherstacks.watcher import OtherStacks
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import DEVICE_CLASS, NODE

log = logging.getLogger(__name__)

# The API server records who wrote a label only on an object that already has a managedFields entry.
_FIRST_MANAGED_FIELDS_ENTRY = {
    "manager": CONTROLLER_FIELD_MANAGER,
    "operation": "Update",
    "apiVersion": "v1",
    "fieldsType": "FieldsV1",
    "fieldsV1": {},
}


def inventory_conditions(failure: str | None) -> Mapping[str, ConditionResult]:
    """Return the condition that node labels share with the status of PhysicalGPUs."""
    if failure:
        return {"InventoryReady": ConditionResult("False", "WriteFailed", failure)}
    return {
        "InventoryReady": ConditionResult("True", "Current", "PhysicalGPUs and node labels are up to date")
    }


class NodeLabelReconciler(PerNodeReconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "labels")
        self.idle = asyncio.Event()
        """It is clear while labels are being written."""
        self.idle.set()
        self.cache.nodes.on_view(lambda node: self.enqueue([node.name]))
        self.watch(self.cache.nodes)
        self._other_stacks = context.get(OtherStacks)
        self._other_stacks.on_change(self._enqueue_all)
        self.watch(self._other_stacks)
        self._gate = context.get(ExtendedResourceGate)
        self._gate_is_on: bool | None = None
        """Whether DRA serves extended resources. It is None until that is known."""
        device_classes = self.cache.objects(DEVICE_CLASS)
        self.watch(device_classes, required=False)
        device_classes.on_sync(self.trigger)

    async def reconcile(self) -> None:
        self.idle.clear()
        try:
            try:
                await self._read_gate()
            finally:  # Nodes in the other modes do not wait for the gate.
                await super().reconcile()
        finally:
            self.idle.set()

    async def _read_gate(self) -> None:
        if not (self.cache.policy.spec and self.cache.objects(DEVICE_CLASS).has_synced):
            return
        is_on = await self._gate.is_on()
        if is_on != self._gate_is_on:
            self._gate_is_on = is_on
            self._enqueue_all()

    async def reconcile_node(self, name: str, spec: PolicySpec) -> None:
        node = self.cache.nodes.get(name)
        if not node:
            return
        views = self.cache.gpus_of(name)
        changes = label_changes(node, views, spec, dra_extended_resources=bool(self._gate_is_on))
        if self._gate_is_on is None and node_mode(node, spec) is Mode.DRA:
            # A label that depends on the gate stays as it is until the gate is known.
            if_on = label_changes(node, views, spec, dra_extended_resources=True)
            changes = dict(changes.items() & if_on.items())
        await self._patch(node, self._other_stacks.uncontested(name, changes, spec))

    def conditions(self) -> Mapping[str, ConditionResult]:
        return inventory_conditions(self.failure)

    async def tear_down(self, spec: PolicySpec) -> None:
        for node in self.cache.nodes.values():
            await self._patch(node, label_changes(node, (), spec, leaving=True))

    async def _patch(self, node: NodeView, changes: LabelChanges) -> None:
        """This is a merge patch, since server-side apply could not remove the labels that gpuid left."""
        if not changes:
            return
        metadata: Json = {"labels": changes}
        if not node.has_managed_fields:
            metadata["managedFields"] = [_FIRST_MANAGED_FIELDS_ENTRY]
        try:
            written = await self.client.patch(
                NODE.path(name=node.name), {"metadata": metadata}, CONTROLLER_FIELD_MANAGER
            )
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return
            raise
        self.cache.record_write(NODE, written)
        log.info("labelled", extra={"node": node.name, "changes": len(changes)})
