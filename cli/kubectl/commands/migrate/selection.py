"""Selects the nodes that a `migrate` command is about."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard.allocator.device_plugins import gpu_resources, vendor_of
from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpuRow, list_gpu_rows
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE
from gpuyard.kube.objects import Node, Pod
from gpuyard.kube.pods import extended_resources


@dataclass(frozen=True)
class NodeSelection:
    nodes: dict[str, Node]
    gpus: list[PhysicalGpuRow]
    unobserved: Sequence[str] = ()
    """The nodes that match and whose device plugin offers GPUs, but that have no PhysicalGPU."""


async def select_nodes(client: Client, names: Sequence[str], selector: str | None) -> NodeSelection:
    """Select the GPU nodes that have those names and match the selector. Either may be left out."""
    rows = await list_gpu_rows(client)
    gpu_nodes = {row.node for row in rows}
    if unknown := sorted(set(names) - gpu_nodes):
        raise GpuyardError(
            f"{unknown[0]} has no GPU that gpuyard knows; its agent must run there, if only in the mode none"
        )
    listed = await list_required(client, NODE, {"labelSelector": selector or ""})
    by_name = {node["metadata"]["name"]: node for node in listed}
    wanted = sorted(by_name.keys() & names if names else by_name)
    nodes = {name: by_name[name] for name in wanted if name in gpu_nodes}
    if not nodes:
        raise GpuyardError("no node with a GPU is selected")
    unobserved = [name for name in wanted if name not in nodes and any(gpu_resources(by_name[name]).values())]
    return NodeSelection(nodes, [row for row in rows if row.node in nodes], unobserved)


def uses_device_plugin(pod: Pod) -> bool:
    served_by_dra = pod.get("status", {}).get("extendedResourceClaimStatus")
    return not served_by_dra and any(map(vendor_of, extended_resources(pod["spec"])))
