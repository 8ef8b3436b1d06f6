"""What runs on one node, and how its pods have got their GPUs."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from gpuyard.cli.kubectl.commands.migrate.selection import uses_device_plugin
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.physicalgpus import list_gpus
from gpuyard.domain.digest import digest
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.kube.claims import claim_names, occupies_device
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE, POD, RESOURCE_CLAIM
from gpuyard.kube.objects import Node, Pod
from gpuyard.kube.pods import namespaced_name, unfinished_pods_selector
from gpuyard.vendors.other_stacks import RecognizedComponent, recognize_pod
from gpuyard.vendors.registry import vendor_profiles
from gpuyard.vendors.stack_components import Role


@dataclass(frozen=True)
class ClaimedDevice:
    pod: str
    """The pod's `namespace/name`."""
    driver: str
    device: str


@dataclass(frozen=True)
class NodeFacts:
    node: Node
    pods: Sequence[Pod] = ()
    """The node's pods that have not ended."""
    gpus: Sequence[Gpu] = ()
    claimed: Sequence[ClaimedDevice] = ()

    @classmethod
    async def read(cls, client: Client, name: str) -> Self:
        node, pods, gpus = await asyncio.gather(
            client.get(NODE.path(name=name)), list_node_pods(client, name), list_gpus(client, name)
        )
        claimed = await asyncio.gather(*(_claimed_devices(client, pod) for pod in pods))
        devices = [device for of_pod in claimed for device in of_pod]
        return cls(node, pods, [physical.gpu for physical in gpus], devices)

    @property
    def name(self) -> str:
        return self.node["metadata"]["name"]

    @property
    def labels(self) -> Mapping[str, str]:
        return self.node["metadata"].get("labels", {})

    def components(self, *roles: Role) -> dict[str, RecognizedComponent]:
        """Return the other stacks' pods that have one of these roles, or all of them, by name."""
        recognized = {namespaced_name(pod): recognize_pod(pod) for pod in self.pods}
        return {name: part for name, part in recognized.items() if part and (not roles or part.role in roles)}

    def plugin_pods(self) -> set[str]:
        """Return the pods that have a GPU from a device plugin."""
        return {namespaced_name(pod) for pod in self.pods if uses_device_plugin(pod)}

    def claim_pods(self) -> set[str]:
        """Return the pods that have a GPU through a claim."""
        drivers = {profile.driver for profile in vendor_profiles().values()}
        return {claimed.pod for claimed in self.claimed if claimed.driver in drivers}

    def pods_with_our_claims(self) -> set[str]:
        """Return those among them whose device has the name that the agent gives it."""
        profiles = vendor_profiles()
        ours = {(profiles[gpu.vendor].driver, profiles[gpu.vendor].device_name(gpu)) for gpu in self.gpus}
        return {item.pod for item in self.claimed if (item.driver, gpu_name_of(item.device)) in ours}

    def partitions_digest(self) -> str:
        """The placements are left out, since a MIG manager compares only the modes and the profiles."""
        layouts = sorted(
            (gpu.address, sorted(partition.profile.name for partition in gpu.partitions))
            for gpu in self.gpus
            if gpu.partitioning and gpu.partitioning.enabled
        )
        requests = (profile.upstream.layout_label for profile in vendor_profiles().values())
        return digest(layouts, [self.labels.get(label) for label in requests if label])


async def list_node_pods(client: Client, name: str) -> list[Pod]:
    query = {"fieldSelector": unfinished_pods_selector(name)}
    return await list_required(client, POD, query)


async def _claimed_devices(client: Client, pod: Pod) -> list[ClaimedDevice]:
    names = claim_names(pod)
    if extended := pod.get("status", {}).get("extendedResourceClaimStatus"):
        names.add(extended["resourceClaimName"])
    devices = []
    for name in sorted(names):
        claim = await client.get_or_none(RESOURCE_CLAIM.path(pod["metadata"]["namespace"], name))
        allocation = claim.get("status", {}).get("allocation") if claim else None
        for result in allocation["devices"].get("results", ()) if allocation else ():
            if occupies_device(result):
                devices.append(ClaimedDevice(namespaced_name(pod), result["driver"], result["device"]))
    return devices
