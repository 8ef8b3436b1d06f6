"""Says which pods have which devices, from their ResourceClaims. The controller and the plugin share it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from gpuyard.api.labels import MANAGED_BY
from gpuyard.kube.claims import claim_names, occupies_device, reserved_groups, reserved_pods
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import POD, RESOURCE_CLAIM, is_terminating
from gpuyard.kube.objects import Pod, ResourceClaim
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, namespaced_name

DeviceKey = tuple[str, str, str]
"""A device's driver, pool and name. Each of our pools is named after its node."""


@dataclass(frozen=True)
class GpuConsumer:
    """A pod that has devices of one node."""

    name: str
    """The pod's `namespace/name`. A PodGroup that has no pod at the moment stands in for its next pods."""
    node: str = ""
    devices: frozenset[DeviceKey] = frozenset()
    pod: Pod | None = field(default=None, compare=False)
    """None if the pod was not looked up, has been deleted, or is not bound to the node yet."""
    ours: bool = False
    """Whether it is a vendor's exporter or an MPS pod, which gpuyard deploys and which occupies no GPU."""
    pci_addresses: frozenset[str] = frozenset()
    """The PCI addresses of the GPUs behind `devices`, if the query knew the node's GPUs."""

    @property
    def living_pod(self) -> Pod | None:
        """The pod, unless it has gone or is already terminating."""
        return self.pod if self.pod and not is_terminating(self.pod) else None


@dataclass(frozen=True)
class ClaimAllocation:
    """The devices of one ResourceClaim, and what the claim is reserved for."""

    name: str
    """The claim's `namespace/name`."""
    devices: Mapping[DeviceKey, frozenset[str]]
    """The devices that it occupies, each with the keys of the taints that it tolerates. "" is any key."""
    unoccupied_devices: tuple[DeviceKey, ...]
    """The devices that it has with admin access or for an MPS pod, which keeps them from nobody."""
    pods: Mapping[str, str]
    """The UID of each pod that it is reserved for, by `namespace/name`."""
    groups: tuple[tuple[str, str], ...]
    """The resource and name of each PodGroup that it is reserved for. A group's pods are not in `pods`."""
    ours: bool

    @classmethod
    def from_object(cls, claim: ResourceClaim, drivers: Collection[str] | None = None) -> "ClaimAllocation":
        """With `drivers`, the devices of any other driver are left out."""
        metadata = claim["metadata"]
        devices: dict[DeviceKey, frozenset[str]] = {}
        unoccupied: list[DeviceKey] = []
        for result in claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ()):
            if drivers is not None and result["driver"] not in drivers:
                continue
            key = result["driver"], result["pool"], result["device"]
            if occupies_device(result):
                devices[key] = frozenset(entry.get("key", "") for entry in result.get("tolerations", ()))
            else:
                unoccupied.append(key)
        return cls(
            name=f"{metadata['namespace']}/{metadata['name']}",
            devices=devices,
            unoccupied_devices=tuple(unoccupied),
            pods={f"{metadata['namespace']}/{pod['name']}": pod["uid"] for pod in reserved_pods(claim)},
            groups=tuple((group["resource"], group["name"]) for group in reserved_groups(claim)),
            ours=MANAGED_BY.items() <= metadata.get("labels", {}).items(),
        )

    @property
    def namespace(self) -> str:
        return self.name.partition("/")[0]

    def pod_names(self, pods: Mapping[str, Pod]) -> list[str]:
        """Return the claim's pods as `namespace/name`. A group's pods are looked for in `pods`.

        A pod in `pods` that only has the name of a reserved pod, and another UID, is left out.
        """
        names = [
            name
            for name, uid in self.pods.items()
            if name not in pods or pods[name]["metadata"]["uid"] == uid
        ]
        if self.groups:
            namespace, _, claim_name = self.name.partition("/")
            names += [
                name
                for name, pod in pods.items()
                if pod["metadata"]["namespace"] == namespace and claim_name in claim_names(pod)
            ]
        return list(dict.fromkeys(names))


def consumers_of(
    claims: Iterable[ClaimAllocation], pods: Mapping[str, Pod], *, every_reservation: bool = False
) -> list[GpuConsumer]:
    """Return the pods that occupy the claims' devices, sorted by name. `pods` is by `namespace/name`.

    `every_reservation` adds those that occupy nothing and still need an agent: pods with admin access,
    MPS pods, and groups that have no pod at the moment.
    """
    devices: dict[tuple[str, str, bool], set[DeviceKey]] = {}
    for claim in claims:
        names = claim.pod_names(pods)
        claimed = dict.fromkeys(claim.devices, False)
        if every_reservation:
            claimed = dict.fromkeys(claim.unoccupied_devices, claim.ours) | claimed
            names = names or [
                f"{claim.namespace}/{group} (in {resource}, with no pod yet)"
                for resource, group in claim.groups
            ]
        for name in names:
            for device, ours in claimed.items():
                devices.setdefault((name, device[1], ours), set()).add(device)
    return [
        GpuConsumer(name, node, frozenset(keys), pods.get(name), ours)
        for (name, node, ours), keys in sorted(devices.items())
    ]


async def list_consumers(
    client: Client, drivers: Collection[str] | None = None, *, every_reservation: bool = False
) -> list[GpuConsumer]:
    """Ask the API server for `consumers_of` all claims. Pods are listed only where a group has a claim."""
    listed = await client.list_or_none(RESOURCE_CLAIM.path()) or ()
    claims = [ClaimAllocation.from_object(claim, drivers) for claim in listed]
    pods: dict[str, Pod] = {}
    for namespace in {c.namespace for c in claims if c.groups and (c.devices or c.unoccupied_devices)}:
        query = {"fieldSelector": UNFINISHED_PODS_SELECTOR}
        for pod in await client.list_or_none(POD.path(namespace), query) or ():
            pods[namespaced_name(pod)] = pod
    return consumers_of(claims, pods, every_reservation=every_reservation)
