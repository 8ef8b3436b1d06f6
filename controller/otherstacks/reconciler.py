"""Puts the nodes that a vendor's operator serves in the mode `none`, for as long as it serves them."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from gpuyard.api.clusterpolicy.names import TAKEN_OVER_CONDITION
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import MODE_LABEL, OBSERVED_FOR_LABEL, Mode
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.per_node import PerNodeReconciler
from gpuyard.controller.otherstacks.views import NodeModeView
from gpuyard.controller.otherstacks.watcher import OtherStacks
from gpuyard.domain.text import join_truncated
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE, POD
from gpuyard.kube.pods import unfinished_pods_selector
from gpuyard.vendors.other_stacks import recognize_pod
from gpuyard.vendors.running_operators import RunningOperators

log = logging.getLogger(__name__)

# The reconciler of the GPU labels removes every unknown label of the controller's usual manager.
_FIELD_MANAGER = "gpuyard-observed-nodes"
_POD_POLL_SECONDS = 2
_MAX_NAMED = 3

LabelChanges = Mapping[str, str | None]
_RELEASE: LabelChanges = {MODE_LABEL: None, OBSERVED_FOR_LABEL: None}


def mode_label_changes(node: NodeModeView, operators: RunningOperators, policy_mode: Mode) -> LabelChanges:
    """Return the labels to set. A value of None removes its label."""
    vendor = operators.vendor_serving(node.labels)
    if node.has_our_mode:
        return {} if vendor else _RELEASE
    if vendor and MODE_LABEL not in node.labels and policy_mode is not Mode.NONE:
        return {MODE_LABEL: Mode.NONE.value, OBSERVED_FOR_LABEL: vendor}
    return {OBSERVED_FOR_LABEL: None} if OBSERVED_FOR_LABEL in node.labels else {}


class ObservedNodeReconciler(PerNodeReconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "observed nodes")
        self._stacks = context.get(OtherStacks)
        self._observed = self._stacks.nodes.add_index(lambda node: [node.has_our_mode])
        self._stacks.nodes.on_view(lambda node: self.enqueue([node.name]))
        self.cache.nodes.on_view(lambda node: self.enqueue([node.name]))
        self._stacks.on_change(self._enqueue_all)
        self.watch(self._stacks, self._stacks.nodes, self.cache.nodes)

    async def reconcile_node(self, name: str, spec: PolicySpec) -> None:
        node = self._stacks.nodes.get(name)
        if not node:
            return
        operators = self._stacks.operators(spec.vendors)
        changes = mode_label_changes(node, operators, spec.resource_registration)
        if changes and not (changes == _RELEASE and await self._has_plugin(name)):
            await self._patch(node, changes)

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        if not self._stacks.has_synced:
            return {TAKEN_OVER_CONDITION: None}
        if self.failure:
            return {TAKEN_OVER_CONDITION: ConditionResult("False", "WriteFailed", self.failure)}
        count = len(self._observed.get(True, ()))
        if not count:
            return {}
        plugins = join_truncated(self._stacks.plugin_names(), _MAX_NAMED)
        nodes, them = ("1 node is", "it") if count == 1 else (f"{count} nodes are", "them")
        if plugins:
            cause = f"a vendor's operator serves {them} with {plugins}"
        else:
            cause = f"the plugin of a removed operator has yet to leave {them}"
        message = f"{nodes} only observed, because {cause}; `kubectl gpu migrate` takes nodes over"
        return {TAKEN_OVER_CONDITION: ConditionResult("False", "OperatorRunning", message, transient=True)}

    async def tear_down(self, spec: PolicySpec) -> None:
        for node in self._stacks.nodes.values():
            if changes := mode_label_changes(node, RunningOperators(), spec.resource_registration):
                await self._patch(node, changes)

    async def _has_plugin(self, name: str) -> bool:
        """Return whether the operator's plugin has yet to leave the node. If so, the node is queued again."""
        node = self.cache.nodes.get(name)
        if not node or node.plugin_gpus:
            return True  # The Node changes when the plugin stops.
        query = {"fieldSelector": unfinished_pods_selector(name)}
        found = map(recognize_pod, await self.client.list_or_none(POD.path(), query) or ())
        if not any(each and each.role.advertises_gpus and each.switch_label for each in found):
            return False
        self.enqueue([name])
        # A pod on a node that is down does not end, so the periodic reconcile is soon enough for it.
        if node.ready:
            self.loop.trigger_after(_POD_POLL_SECONDS)
        return True

    async def _patch(self, seen: NodeModeView, changes: LabelChanges) -> None:
        """Write only to the Node as we saw it, so that a label which a person has just set is never lost."""
        path = NODE.path(name=seen.name)
        stored = await self.client.get_or_none(path)
        if not stored or NodeModeView.from_object(stored) != seen:
            return  # The watch is about to bring that change, which queues the node again.
        metadata = {"labels": changes, "resourceVersion": stored["metadata"]["resourceVersion"]}
        try:
            written = await self.client.patch(path, {"metadata": metadata}, _FIELD_MANAGER)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
            # A kubelet's heartbeat causes a conflict too, and changes nothing that would queue the node.
            self.enqueue([seen.name])
            self.trigger()
            return
        self._stacks.nodes.record_write(written)
        self.cache.record_write(NODE, written)
        log.info("changed the mode label", extra={"node": seen.name, "labels": dict(changes)})
