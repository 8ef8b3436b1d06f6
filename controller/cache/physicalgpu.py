"""What is kept of each PhysicalGPU, and of each claim."""

from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import NODE_KEY, PORT_ANNOTATION, ConditionType
from gpuyard.controller.cache.views import DRA_DRIVERS
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import affects_device
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.kube.claims import occupies_device, reserved_groups, reserved_pods
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.vendors.registry import VENDORS, vendor_profiles

DeviceKey = tuple[str, str, str]
"""Driver, pool and name."""


class ClassInputs(NamedTuple):
    """All that a GPUClass sees of a GPU."""

    labels: frozenset[tuple[str, str]]
    vendor: str | None
    profiles: tuple[str, ...]


@lru_cache(maxsize=256)
def _shared(looks: ClassInputs) -> ClassInputs:
    """One copy for all of a node's GPUs."""
    return looks


@lru_cache(maxsize=4096)
def _shared_condition(fields: tuple[tuple[str, object], ...]) -> Json:
    """Most are alike on all of a node's GPUs, and they would be half of our memory."""
    return dict(fields)


@dataclass(frozen=True)
class PhysicalGpuView:
    name: str
    node: str
    gpu: Gpu | None
    """None until the agent has written the status."""
    node_info: Json
    host_port: int | None
    layout: tuple[str, int]
    """The one that its agent says it follows, and the generation."""
    class_inputs: ClassInputs
    faults: frozenset[str]
    """Their kinds."""
    item: Json
    """The object, with only those parts that its phase and state follow from."""
    faulty_devices: frozenset[str | None] = frozenset()
    """The partitions that its faults concern, with None for the whole card."""

    @classmethod
    def from_object(cls, body: Json) -> "PhysicalGpuView":
        metadata, status = body["metadata"], body.get("status", {})
        annotations, gpu = metadata.get("annotations", {}), physicalgpu_status.from_status(status)
        gpu = gpu if gpu and gpu.vendor in VENDORS else None
        profiles = tuple(p.name for p in gpu.partitioning.profiles) if gpu and gpu.partitioning else ()
        looks = ClassInputs(
            frozenset(metadata.get("labels", {}).items()), gpu.vendor if gpu else None, profiles
        )
        if gpu and gpu.partitioning:  # Thousands of copies of the profiles would be most of our memory.
            gpu = replace(gpu, partitioning=replace(gpu.partitioning, profiles=()))
        partition = status.get("currentState", {}).get("partition", {})
        port = annotations.get(PORT_ANNOTATION, "")
        kept = {key: status[key] for key in ("phase", "message", "driverBinding") if key in status}
        kept["conditions"] = [_shared_condition(tuple(own.items())) for own in status.get("conditions", ())]
        return cls(
            name=metadata["name"],
            node=annotations.get(NODE_KEY, ""),
            gpu=gpu,
            node_info=status.get("nodeInfo", {}),
            host_port=int(port) if port.isascii() and port.isdigit() and len(port) <= 5 else None,
            layout=(partition.get("layout", ""), partition.get("layoutGeneration", 0)),
            faults=frozenset(fault["kind"] for fault in status.get("faults", ())),
            faulty_devices=frozenset(fault.get("device") for fault in status.get("faults", ())),
            class_inputs=_shared(looks),
            item={"metadata": {"generation": metadata["generation"]}, "status": kept},
        )

    @property
    def notices(self) -> list[tuple[str, str, str]]:
        """Reason, node and message."""
        return [(own["reason"], self.node, own["message"]) for own in self.node_info.get("notices", ())]

    @cached_property
    def devices(self) -> frozenset[DeviceKey]:
        """The card, and its virtual functions."""
        if not (gpu := self.gpu):
            return frozenset()
        dialect, functions = (
            vendor_profiles()[gpu.vendor],
            gpu.partitioning.functions if gpu.partitioning else (),
        )
        parts = (
            replace(gpu, pci=replace(gpu.pci, address=at), passthrough=False)
            for at in (gpu.address, *functions)
        )
        return frozenset((dialect.driver, self.node, dialect.device_name(part)) for part in parts)

    def is_faulty_for(self, held: str) -> bool:
        """Whether what is wrong with this unhealthy card touches `held`, a device's name or a plugin's ID."""
        reason = conditions_by_type(self.item).get(ConditionType.HEALTHY, {}).get("reason")
        if not self.gpu or reason not in self.faults:  # The card as a whole is lost or hung.
            return True
        # The status has no IDs of compute instances, so a UUID stands for all of its GPU instance.
        unsplit = [replace(partition, slices_used=None) for partition in self.gpu.partitions]
        parts = self.gpu.partitioning and replace(self.gpu.partitioning, partitions=unsplit)
        card = replace(self.gpu, partitioning=parts)
        return any(affects_device(device, card, held) for device in self.faulty_devices)

    def is_among(self, cards: Container[DeviceKey]) -> bool:
        return any(device in cards for device in self.devices)


def group_by_node(slots: Iterable[PhysicalGpuView]) -> dict[str, list[PhysicalGpuView]]:
    found: dict[str, list[PhysicalGpuView]] = {}
    for slot in slots:
        found.setdefault(slot.node, []).append(slot)
    return found


def complete_gpu_list(slots: Sequence[PhysicalGpuView]) -> list[Gpu] | None:
    """None while the agent is part of the way through a change, or an object is missing."""
    written = [slot for slot in slots if slot.gpu]
    stamps = {(slot.node_info.get("gpuCount"), slot.node_info.get("revision")) for slot in written}
    agreed = len(stamps) == 1 and stamps.pop()[0] == len(written)
    return [slot.gpu for slot in written if slot.gpu] if agreed else None


def parent_gpu(device: DeviceKey) -> DeviceKey:
    """The one that it is, or is a partition of."""
    return *device[:2], gpu_name_of(device[2])


@dataclass(frozen=True)
class ClaimView:
    devices: Mapping[DeviceKey, frozenset[str]]
    """Those that a claim occupies, each with the taints that it tolerates, by key. An empty key is any."""
    pods: Mapping[str, str]
    """Their UIDs, by `namespace/name`."""
    mps: frozenset[tuple[str, str, str]] = frozenset()
    """Its UID, driver and node, if any of its configs asks for MPS."""
    name: str = ""
    for_group: bool = False
    """Whether it is reserved for something that is not a pod, whose pods are then missing from `pods`."""

    @cached_property
    def gpus(self) -> set[DeviceKey]:
        return set(map(parent_gpu, self.devices))

    @classmethod
    def from_object(cls, claim: Json) -> "ClaimView | None":
        status, namespace = claim.get("status", {}), claim["metadata"]["namespace"]
        devices = {
            (r["driver"], r["pool"], r["device"]): frozenset(
                t.get("key", "") for t in r.get("tolerations", ())
            )
            for r in status.get("allocation", {}).get("devices", {}).get("results", ())
            if r["driver"] in DRA_DRIVERS and occupies_device(r)
        }
        pods = {f"{namespace}/{user['name']}": user["uid"] for user in reserved_pods(claim)}
        configs = [
            c.get("opaque", {}) for c in status.get("allocation", {}).get("devices", {}).get("config", ())
        ]
        drivers = {own["driver"] for own in configs if _asks_for_mps(own)}
        mps = frozenset((claim["metadata"]["uid"], *device[:2]) for device in devices if device[0] in drivers)
        name = f"{namespace}/{claim['metadata']['name']}"
        return cls(devices, pods, mps, name, bool(reserved_groups(claim))) if devices else None


def names_in_use(slots: Iterable[PhysicalGpuView], claimed: Container[DeviceKey]) -> set[str]:
    """The names of those that pods or claims have."""
    return {s.name for s in slots if s.is_among(claimed) or is_condition_true(s.item, ConditionType.IN_USE)}


def _asks_for_mps(opaque: Json) -> bool:
    for dialect in vendor_profiles().values():
        with suppress(GpuyardError):  # The agent tells the claim's owner.
            if dialect.driver == opaque.get("driver") and (
                config := dialect.parse_config(opaque.get("parameters"))
            ):
                return config.mps is not None
    return False
