"""Keeps the GPU labels of each Node current."""

import asyncio
import logging
from collections.abc import Mapping
from http import HTTPStatus

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import CONTROLLER_FIELD_MANAGER
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.per_node import PerNodeReconciler
from gpuyard.controller.nodelabels.desired import LabelChanges, label_changes
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE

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

    async def reconcile(self) -> None:
        self.idle.clear()
        try:
            await super().reconcile()
        finally:
            self.idle.set()

    async def reconcile_node(self, name: str, spec: PolicySpec) -> None:
        node = self.cache.nodes.get(name)
        if node:
            await self._patch(node, label_changes(node, self.cache.gpus_of(name), spec))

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
