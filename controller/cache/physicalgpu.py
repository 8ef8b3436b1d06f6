"""The small views that the cache keeps of PhysicalGPUs, and of the ResourceClaims that occupy them."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import NODE_KEY, PORT_ANNOTATION, ConditionType
from gpuyard.controller.cache.views import DRA_DRIVERS
from gpuyard.domain import physicalgpu_status
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.health import affects_device
from gpuyard.domain.inventory_completeness import is_complete
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.domain.reported_faults import ReportedFault, reported_faults, reported_warnings
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.consumers import ClaimAllocation, DeviceKey
from gpuyard.kube.objects import GenericObject, ResourceClaim
from gpuyard.vendors.registry import VENDORS, vendor_profile, vendor_profiles

_MAX_PORT_DIGITS = 5


class ClassInputs(NamedTuple):
    """All that a GPUClass sees of a GPU."""

    labels: frozenset[tuple[str, str]]
    vendor: str | None
    profiles: tuple[str, ...]


@lru_cache(maxsize=256)
def _interned_inputs(inputs: ClassInputs) -> ClassInputs:
    """Return one shared copy for all of a node's GPUs."""
    return inputs


@lru_cache(maxsize=4096)
def _interned_condition(fields: tuple[tuple[str, object], ...]) -> Json:
    """Most conditions are alike on all of a node's GPUs, and separate copies would be half of our memory."""
    return dict(fields)


@dataclass(frozen=True)
class PhysicalGpuView:
    name: str
    node: str
    gpu: Gpu | None
    """None until the agent has written the status."""
    node_info: Json
    host_port: int | None
    """The port of an agent that runs on the host, and not in a pod."""
    layout: tuple[str, int]
    """The name and the generation of the layout that the agent says it follows."""
    class_inputs: ClassInputs
    faults: frozenset[str]
    """The kinds of the GPU's faults."""
    item: Json
    """The object, with only those parts that its phase and management state follow from."""
    faulty_devices: frozenset[str | None] = frozenset()
    """The partitions that its faults concern. None stands for the whole GPU."""
    reported_faults: tuple[ReportedFault, ...] = ()
    """Its faults in full. Being lost or hung is one of them."""
    reported_warnings: tuple[ReportedFault, ...] = ()

    @classmethod
    def from_object(cls, physical_gpu: GenericObject) -> "PhysicalGpuView":
        metadata = physical_gpu["metadata"]
        annotations = metadata.get("annotations", {})
        status = physical_gpu.get("status", {})
        gpu = physicalgpu_status.from_status(status)
        if gpu and gpu.vendor not in VENDORS:
            gpu = None
        profiles: tuple[str, ...] = ()
        if gpu and gpu.partitioning:
            # Thousands of copies of the whole profiles would be most of our memory, so only names are kept.
            profiles = tuple(profile.name for profile in gpu.partitioning.profiles)
            gpu = replace(gpu, partitioning=replace(gpu.partitioning, profiles=()))
        inputs = ClassInputs(
            frozenset(metadata.get("labels", {}).items()), gpu.vendor if gpu else None, profiles
        )
        partition = status.get("currentState", {}).get("partition", {})
        kept: Json = {key: status[key] for key in ("phase", "message", "driverBinding") if key in status}
        kept["conditions"] = [
            _interned_condition(tuple(condition.items())) for condition in status.get("conditions", ())
        ]
        return cls(
            name=metadata["name"],
            node=annotations.get(NODE_KEY, ""),
            gpu=gpu,
            node_info=status.get("nodeInfo", {}),
            host_port=_parse_port(annotations.get(PORT_ANNOTATION, "")),
            layout=(partition.get("layout", ""), partition.get("layoutGeneration", 0)),
            faults=frozenset(fault["kind"] for fault in status.get("faults", ())),
            faulty_devices=frozenset(fault.get("device") for fault in status.get("faults", ())),
            reported_faults=reported_faults(status),
            reported_warnings=reported_warnings(status),
            class_inputs=_interned_inputs(inputs),
            item={"metadata": {"generation": metadata["generation"]}, "status": kept},
        )

    @property
    def notices(self) -> list[tuple[str, str, str]]:
        """The reason, the node and the message of each thing that the agent says its node lacks."""
        return [
            (notice["reason"], self.node, notice["message"]) for notice in self.node_info.get("notices", ())
        ]

    @cached_property
    def devices(self) -> frozenset[DeviceKey]:
        """The devices of the whole GPU and of its virtual functions."""
        gpu = self.gpu
        if gpu is None:
            return frozenset()
        profile = vendor_profile(gpu.vendor)
        addresses = (gpu.address, *(gpu.partitioning.functions if gpu.partitioning else ()))
        functions = (
            replace(gpu, pci=replace(gpu.pci, address=address), passthrough=False) for address in addresses
        )
        return frozenset((profile.driver, self.node, profile.device_name(function)) for function in functions)

    @property
    def is_lost_or_hung(self) -> bool:
        return self.reason(ConditionType.HEALTHY) in (UnavailableReason.LOST, UnavailableReason.HUNG)

    def reason(self, condition_type: str) -> str | None:
        """Return the reason of that condition, or None if the GPU does not have the condition."""
        return conditions_by_type(self.item).get(condition_type, {}).get("reason")

    def is_faulty_for(self, device: str) -> bool:
        """Return whether this unhealthy GPU's problem affects `device`: a DRA name or a plugin's ID."""
        if not self.gpu or self.reason(ConditionType.HEALTHY) not in self.faults:
            return True  # The GPU as a whole is lost or hung.
        # The status has no IDs of compute instances, so a UUID stands for all of its GPU instance.
        unsplit = [replace(partition, slices_used=None) for partition in self.gpu.partitions]
        partitioning = self.gpu.partitioning and replace(self.gpu.partitioning, partitions=unsplit)
        gpu = replace(self.gpu, partitioning=partitioning)
        return any(affects_device(faulty, gpu, device) for faulty in self.faulty_devices)

    def is_among(self, devices: Container[DeviceKey]) -> bool:
        return any(device in devices for device in self.devices)


def _parse_port(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_PORT_DIGITS else None


def group_by_node(views: Iterable[PhysicalGpuView]) -> dict[str, list[PhysicalGpuView]]:
    groups: dict[str, list[PhysicalGpuView]] = {}
    for view in views:
        groups.setdefault(view.node, []).append(view)
    return groups


def complete_gpu_list(views: Sequence[PhysicalGpuView]) -> list[Gpu] | None:
    """Return one node's GPUs, or None while its agent is amid a change or an object is missing."""
    gpus = [view.gpu for view in views if view.gpu]
    return gpus if is_complete([view.node_info for view in views if view.gpu]) else None


def names_in_use(views: Iterable[PhysicalGpuView], claimed: Container[DeviceKey]) -> set[str]:
    """Return the names of the PhysicalGPUs that a claim occupies, or that their agent says a pod has."""
    return {
        view.name
        for view in views
        if view.is_among(claimed) or is_condition_true(view.item, ConditionType.IN_USE)
    }


def parent_gpu(device: DeviceKey) -> DeviceKey:
    """Return the device of the whole GPU that `device` is, or is a partition of."""
    driver, pool, name = device
    return driver, pool, gpu_name_of(name)


@dataclass(frozen=True)
class ClaimView(ClaimAllocation):
    """A claim that occupies at least one of our devices."""

    mps: frozenset[tuple[str, str, str]] = frozenset()
    """The claim's UID, the driver and the node, for each driver whose config asks for MPS."""

    @cached_property
    def gpus(self) -> set[DeviceKey]:
        return set(map(parent_gpu, self.devices))

    @classmethod
    def from_claim(cls, claim: ResourceClaim) -> "ClaimView | None":
        allocation = ClaimAllocation.from_object(claim, DRA_DRIVERS)
        if not allocation.devices:
            return None
        configs = [
            config.get("opaque", {}) for config in claim["status"]["allocation"]["devices"].get("config", ())
        ]
        mps_drivers = {config["driver"] for config in configs if _asks_for_mps(config)}
        uid = claim["metadata"]["uid"]
        mps = frozenset(
            (uid, driver, node) for driver, node, _ in allocation.devices if driver in mps_drivers
        )
        return cls(**vars(allocation), mps=mps)


def _asks_for_mps(opaque: Json) -> bool:
    for profile in vendor_profiles().values():
        if profile.driver == opaque.get("driver"):
            try:
                config = profile.parse_config(opaque.get("parameters"))
            except GpuyardError:
                return False  # The agent reports an invalid config to the claim's owner.
            return config is not None and config.mps is not None
    return False
