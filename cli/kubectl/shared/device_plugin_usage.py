"""Works out which of the devices that device plugins advertise are in use or out of service.

A Node shows only counts. If they match its PhysicalGPUs one to one, those tell the rest. If the GPUs are
shared or partitioned, the node's pods have to be listed.
"""

import asyncio
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuyard.allocator.device import UNHEALTHY, Device
from gpuyard.allocator.device_plugins import gpu_resources, plugin_device, vendor_of
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpuRow
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import POD
from gpuyard.kube.objects import Node, Pod
from gpuyard.kube.pods import extended_resources, unfinished_pods_selector


@dataclass(frozen=True)
class _NodeResource:
    """One device plugin resource on one node, with that vendor's GPUs there."""

    node: str
    name: str
    capacity: int
    allocatable: int
    gpus: Sequence[PhysicalGpuRow]

    @property
    def has_one_device_per_gpu(self) -> bool:
        in_service = sum(not gpu.out_of_service_reason for gpu in self.gpus)
        return self.capacity == len(self.gpus) and self.allocatable == in_service

    def devices_from_gpus(self) -> Iterator[Device]:
        for gpu in self.gpus:
            yield plugin_device(self.name, self.node, gpu.model, gpu.out_of_service_reason, in_use=gpu.in_use)

    def devices_from_pods(self, pods: Sequence[Pod] | None) -> Iterator[Device]:
        """`pods` is None if the user may not list them. All devices then count as in use if any may be."""
        if pods is not None:
            in_use = sum(extended_resources(pod["spec"]).get(self.name, 0) for pod in pods)
        elif not self.gpus or any(gpu.in_use for gpu in self.gpus):
            in_use = self.allocatable
        else:
            in_use = 0
        models = {gpu.model for gpu in self.gpus}
        model = models.pop() if len(models) == 1 else ""
        reason = next(filter(None, (gpu.out_of_service_reason for gpu in self.gpus)), UNHEALTHY)
        for index in range(self.capacity):
            out_of_service = None if index < self.allocatable else reason
            yield plugin_device(self.name, self.node, model, out_of_service, in_use=index < in_use)


async def read_plugin_devices(
    client: Client, nodes: Mapping[str, Node], rows: Sequence[PhysicalGpuRow], dra_nodes: Collection[str]
) -> tuple[list[Device], bool]:
    """Return the device plugins' devices, and whether it is known exactly which of them are in use."""
    gpus: dict[tuple[str, str | None], list[PhysicalGpuRow]] = {}
    for row in rows:
        gpus.setdefault((row.node, row.vendor), []).append(row)

    devices: list[Device] = []
    divided = []
    for node_name, node in nodes.items():
        for name, capacity in gpu_resources(node, "capacity").items():
            allocatable = gpu_resources(node).get(name, 0)
            plugin_has_stopped = not capacity or (node_name in dra_nodes and not allocatable)
            if plugin_has_stopped:
                continue
            vendor_gpus = gpus.get((node_name, vendor_of(name)), [])
            resource = _NodeResource(node_name, name, capacity, allocatable, vendor_gpus)
            if resource.has_one_device_per_gpu:
                devices += resource.devices_from_gpus()
            else:
                divided.append(resource)

    node_names = sorted({resource.node for resource in divided})
    pod_lists = await asyncio.gather(*(_list_pods_if_allowed(client, name) for name in node_names))
    pods_by_node = dict(zip(node_names, pod_lists, strict=True))
    for resource in divided:
        devices += resource.devices_from_pods(pods_by_node[resource.node])
    return devices, None not in pod_lists


async def _list_pods_if_allowed(client: Client, node: str) -> list[Pod] | None:
    query = {"fieldSelector": unfinished_pods_selector(node)}
    return await if_allowed(client.list_or_none(POD.path(), query))
