"""Knows which components of the other stacks run on which nodes, for the reconcilers that must avoid them."""

import time
from collections.abc import Callable, Iterable, Mapping

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import Mode, labelled_mode
from gpuyard.api.names import DOMAIN
from gpuyard.controller.framework.context import Context
from gpuyard.controller.otherstacks.views import NodeModeView, StackDaemonSetView, refuses_host_paths
from gpuyard.kube import kinds
from gpuyard.vendors.registry import vendor_profile
from gpuyard.vendors.running_operators import RunningOperators
from gpuyard.vendors.stack_components import Role


class OtherStacks:
    """Only its watch of DaemonSets is new. The other stores share the watches that the cache has anyway."""

    def __init__(self, context: Context) -> None:
        cache = context.cache
        self.nodes = cache.watch(kinds.NODE, NodeModeView.from_object)
        self._crds = cache.crds
        self._daemon_sets = cache.watch(kinds.DAEMON_SET, StackDaemonSetView.from_object)
        self._confined_namespaces = cache.watch(kinds.NAMESPACE, refuses_host_paths)
        self._sources = (self.nodes, self._crds, self._daemon_sets, self._confined_namespaces)
        self._handlers: list[Callable[[], None]] = []
        self._running: list[StackDaemonSetView] = []
        self._operator_groups: set[str] = set()
        self.has_synced = False
        self.nodes.on_sync(self._update)
        for source in self._sources[1:]:
            source.on_change(self._update)

    def on_change(self, handler: Callable[[], None]) -> None:
        """Call `handler` when a DaemonSet of another stack comes, goes or moves. A Node causes no call."""
        self._handlers.append(handler)

    def operators(self, vendors: Iterable[str]) -> RunningOperators:
        """An operator whose vendor the policy does not manage is in nobody's way."""
        managed = set(vendors)
        switches = set()
        label_new_nodes = False
        for daemon_set in self._running:
            found = daemon_set.recognized
            if found.vendor in managed and found.switch_label and found.role is not Role.FEATURE_DISCOVERY:
                switches.add(found.switch_label)
                label_new_nodes |= found.role.advertises_gpus and self._is_run_by_operator(daemon_set)
        return RunningOperators(frozenset(switches), label_new_nodes)

    def plugin_names(self) -> list[str]:
        """Return the `namespace/name` of each DaemonSet with which an operator advertises GPUs."""
        return [
            f"{daemon_set.namespace}/{daemon_set.name}"
            for daemon_set in self._running
            if daemon_set.recognized.role.advertises_gpus and daemon_set.recognized.switch_label
        ]

    def uncontested(
        self, name: str, changes: Mapping[str, str | None], spec: PolicySpec
    ) -> dict[str, str | None]:
        """Return those of the changes to a node's labels that no other stack writes on that node."""
        node = self.nodes.get(name)
        if not (node and changes):
            return dict(changes)
        operators = self.operators(spec.vendors)
        awaits_mode = not labelled_mode(node.labels) and spec.resource_registration is not Mode.NONE
        if awaits_mode and (
            operators.vendor_serving(node.labels)
            or operators.seconds_to_wait(node.labels, time.time() - node.created)
        ):
            # The node's agent only observes, although the mode label does not say so yet.
            return {key: value for key, value in changes.items() if key.startswith(f"{DOMAIN}/")}
        others = [each for each in self._running if each.runs_on(name, node.labels)]
        return {
            key: value for key, value in changes.items() if not any(_writes(each, key) for each in others)
        }

    def _is_run_by_operator(self, daemon_set: StackDaemonSetView) -> bool:
        operator = vendor_profile(daemon_set.recognized.vendor).upstream.operator
        return bool(operator and operator.api_group in daemon_set.owner_groups & self._operator_groups)

    def _update(self) -> None:
        if not all(source.has_synced for source in self._sources):
            return
        # A tenant must not be able to take nodes from gpuyard with a DaemonSet that could never run.
        running = sorted(
            (
                each
                for each in self._daemon_sets.values()
                if not self._confined_namespaces.get(each.namespace)
            ),
            key=lambda each: (each.namespace, each.name),
        )
        owners = {group for each in running for group in each.owner_groups}
        groups = owners & {crd.name.partition(".")[2] for crd in self._crds.values()}
        if (True, running, groups) != (self.has_synced, self._running, self._operator_groups):
            self.has_synced, self._running, self._operator_groups = True, running, groups
            for handler in self._handlers:
                handler()


def _writes(daemon_set: StackDaemonSetView, label: str) -> bool:
    upstream = vendor_profile(daemon_set.recognized.vendor).upstream
    if daemon_set.recognized.role is Role.FEATURE_DISCOVERY:
        return upstream.is_discovered_label(label)
    return daemon_set.recognized.role is Role.MIG_MANAGER and label == f"{upstream.layout_label}.state"
