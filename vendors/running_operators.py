"""Decides from a node's labels whether a vendor's operator has the node.

The agent and the controller both use this rule, so a new node's agent need not wait for the controller.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpuyard.vendors.other_stacks import stack_components
from gpuyard.vendors.registry import vendor_profile
from gpuyard.vendors.stack_components import SWITCHED_OFF, Role, StackComponent

NEW_NODE_SECONDS = 300
"""How long Node Feature Discovery gets to reach a new node. It may never run on a node that has a taint."""

_NFD_PREFIX = "feature.node.kubernetes.io/"


@dataclass(frozen=True)
class RunningOperators:
    """What the controller has seen of the operators. Without it, a switch label may be only a leftover."""

    switches: frozenset[str] = frozenset()
    """The switch labels of the device plugins, DRA drivers and MIG managers whose DaemonSets exist."""
    label_new_nodes: bool = False
    """Whether an operator is there to turn these switches on for each GPU node that joins."""

    @property
    def advertise_gpus(self) -> bool:
        return any(self._plugins())

    def vendor_serving(self, labels: Mapping[str, str]) -> str | None:
        """Return the vendor whose operator advertises the node's GPUs, or is about to."""
        for vendor, plugin in self._plugins():
            if plugin.is_switched_on(labels):
                return vendor
        for vendor in self._vendors_yet_to_decide(labels):
            operator = vendor_profile(vendor).upstream.operator
            if operator and any(labels.get(key) == "true" for key in operator.gpu_node_labels):
                return vendor
        return None

    def seconds_to_wait(self, labels: Mapping[str, str], node_age: float) -> float:
        """Return how much longer a new node is left alone, since no operator can know of its GPUs yet."""
        if node_age >= NEW_NODE_SECONDS or not any(self._vendors_yet_to_decide(labels)):
            return 0
        return 0 if any(key.startswith(_NFD_PREFIX) for key in labels) else NEW_NODE_SECONDS - node_age

    def manage_partitions(self, vendor: str, labels: Mapping[str, str]) -> bool:
        """Return whether the vendor's MIG manager runs on the node."""
        return any(
            owner == vendor and component.role is Role.MIG_MANAGER and component.is_switched_on(labels)
            for owner, component in self._components()
        )

    def _components(self) -> Iterator[tuple[str, StackComponent]]:
        if self.switches:
            yield from (entry for entry in stack_components() if entry[1].switch_label in self.switches)

    def _plugins(self) -> Iterator[tuple[str, StackComponent]]:
        return (entry for entry in self._components() if entry[1].role.advertises_gpus)

    def _vendors_yet_to_decide(self, labels: Mapping[str, str]) -> Iterator[str]:
        if not self.label_new_nodes:
            return
        for vendor, plugin in self._plugins():
            operator = vendor_profile(vendor).upstream.operator
            is_opted_out = not operator or labels.get(operator.opt_out_label) == SWITCHED_OFF
            if not (is_opted_out or labels.get(plugin.switch_label or "")):
                yield vendor
