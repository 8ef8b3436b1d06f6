"""The nodes, their GPUs and their maintenance states, as they are at the start of one reconcile."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION
from gpuyard.controller.cache.physicalgpu import (
    PhysicalGpuView,
    complete_gpu_list,
    group_by_node,
    names_in_use,
)
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.config import Installation
from gpuyard.controller.framework.context import Context
from gpuyard.controller.maintenance.job_pod import JobPodBuilder
from gpuyard.domain.node_annotations import ActiveMaintenance, MaintenanceState, readable_maintenance_state
from gpuyard.kube.consumers import DeviceKey

EMPTY_STATE = MaintenanceState()

_NO_POLICY = PolicySpec.model_validate({"resourceRegistration": "none"})


@dataclass(frozen=True)
class FleetSnapshot:
    spec: PolicySpec
    """The ClusterPolicy's spec. Without a policy, this is one that asks for nothing."""
    installation: Installation
    nodes: Mapping[str, NodeView]
    gpus_by_node: Mapping[str, Sequence[PhysicalGpuView]]
    states: Mapping[str, MaintenanceState]
    """Only the nodes that have a readable maintenance annotation are here."""
    claimed_gpus: Container[DeviceKey] = ()
    policy_terminating: bool = False

    @classmethod
    def from_cache(cls, context: Context, states: Mapping[str, MaintenanceState] | None = None) -> Self:
        cache = context.cache
        nodes = {node.name: node for node in cache.nodes.values()}
        return cls(
            spec=cache.policy.spec or _NO_POLICY,
            installation=context.installation,
            nodes=nodes,
            gpus_by_node=group_by_node(cache.physical_gpus.values()),
            states=stored_states(nodes.values()) if states is None else states,
            claimed_gpus=cache.claimed_gpus,
            policy_terminating=cache.policy.terminating,
        )

    @property
    def job_pods(self) -> JobPodBuilder:
        return JobPodBuilder(self.spec, self.installation)

    @property
    def max_disrupted_nodes(self) -> int:
        return self.spec.disruption.max_unavailable_nodes(len(self.gpus_by_node))

    def gpus(self, node: str) -> Sequence[PhysicalGpuView]:
        return self.gpus_by_node.get(node, ())

    def vendor_gpus(self, node: str, vendor: str) -> list[PhysicalGpuView]:
        """Return the vendor's GPUs that are on the node's PCI bus."""
        return [
            view for view in self.gpus(node) if view.gpu and view.gpu.vendor == vendor and view.gpu.on_bus
        ]

    def host_gpu_addresses(self, node: str, vendor: str) -> list[str]:
        """Return the PCI addresses of those of the vendor's GPUs that are not passed through."""
        return pci_addresses(
            view for view in self.vendor_gpus(node, vendor) if view.gpu and not view.gpu.pci.on_vfio
        )

    def gpus_at(self, node: str, addresses: Container[str]) -> list[PhysicalGpuView]:
        return [view for view in self.gpus(node) if view.gpu and view.gpu.address in addresses]

    def has_complete_inventory(self, node: str) -> bool:
        """Return whether the node's agent has finished writing its PhysicalGPUs."""
        return bool(complete_gpu_list(self.gpus(node)))

    def is_in_use(self, view: PhysicalGpuView) -> bool:
        return bool(names_in_use([view], self.claimed_gpus))

    def state(self, node: str) -> MaintenanceState:
        return self.states.get(node, EMPTY_STATE)

    def active(self, node: str, owner: str) -> ActiveMaintenance | None:
        """Return the maintenance that the node is in, if it is `owner`'s."""
        current = self.state(node).current
        return current if current and current.owner == owner else None


def stored_states(nodes: Iterable[NodeView]) -> dict[str, MaintenanceState]:
    states = {}
    for node in nodes:
        state = readable_maintenance_state(node.annotations.get(MAINTENANCE_ANNOTATION))
        if state:
            states[node.name] = state
    return states


def pci_addresses(gpus: Iterable[PhysicalGpuView]) -> list[str]:
    return sorted(view.gpu.address for view in gpus if view.gpu)
