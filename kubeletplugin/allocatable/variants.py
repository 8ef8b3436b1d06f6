"""The devices that one GPU can be advertised as: whole, partitioned, shared, or bound to VFIO."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu, Sharing
from gpuyard.domain.gpuclass_membership import classes_selecting, membership_token
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.partitions import geometry, layouts, names, planner
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.domain.partitions.planner import PartitionPlan, PartsInUse
from gpuyard.kubeletplugin.allocatable.plugin_config import resource_rules
from gpuyard.kubeletplugin.allocations import PreparedDevice
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

_NO_LAYOUT = DesiredLayout("", keeps_partitions=True)
_placement_cache: dict[str, tuple[Gpu, Sequence[Gpu]]] = {}
"""Each GPU's possible partitions, by PCI address. Every change of the node's state asks for them again."""


@dataclass(frozen=True)
class SliceFeatures:
    """The optional features of ResourceSlices that may be used. A device plugin has none of them."""

    passthrough: bool = False
    counters: bool = False
    capacity: bool = False


def desired_layouts(state: NodeState, profile: VendorProfile) -> dict[str, DesiredLayout]:
    """Return each GPU's desired layout, by PCI address.

    A GPUPartitionLayout outranks the vendor's node label. One that only shares a GPU is combined with it.
    """
    label = state.labels.get(profile.upstream.layout_label or "")
    if not (label or state.layouts) or state.mode_of(profile.vendor) in (None, Mode.NONE):
        return {}
    gpus = [gpu for gpu in state.gpus.get(profile.vendor, ()) if gpu.type == "gpu"]
    has_other_manager = state.operators.manage_partitions(profile.vendor, state.labels)
    from_label: Mapping[str, DesiredLayout] = {}
    if label and not has_other_manager:
        from_label = profile.layouts_from_label(label, state.mig_config, gpus)
    technology = profile.upstream.partition_technology
    declared = layouts.desired_by_address(state.layouts or (), state.labels, gpus, technology)
    found = {}
    for gpu in gpus:
        labelled = from_label.get(gpu.address)
        desired = declared.get(gpu.address, labelled)
        if not (desired and state.allows(gpu)):
            continue
        if labelled and desired.keeps_partitions:
            desired = replace(
                labelled, source=desired.source, generation=desired.generation, sharing=desired.sharing
            )
        if desired.passthrough and not (gpu.pci.on_vfio or state.config.manage_binding):
            desired = replace(desired, error="passthrough needs dra.manageBinding")
        if has_other_manager and not desired.keeps_partitions:
            desired = replace(
                desired, error="the MIG manager of the vendor's operator still runs on this node"
            )
        found[gpu.address] = desired
    return found


def partition_plans(state: NodeState, profile: VendorProfile) -> dict[str, PartitionPlan]:
    """Return a plan for each responsive GPU that has a desired layout, by PCI address."""
    desired = desired_layouts(state, profile)
    return {
        gpu.address: planner.plan(gpu, desired[gpu.address], parts_in_use(state, profile, gpu))
        for gpu in state.gpus.get(profile.vendor, ())
        if gpu.address in desired and gpu.responsive
    }


def parts_in_use(state: NodeState, profile: VendorProfile, gpu: Gpu) -> PartsInUse:
    gpus = state.gpus[profile.vendor]

    def is_gpu_or_its_function(other: Gpu) -> bool:
        return gpu.address in (other.address, other.parent)

    # After a reboot, a claim may name a virtual function that the layout has yet to create.
    device_names = {profile.device_name(other) for other in gpus if is_gpu_or_its_function(other)}
    allocated = [
        (claim.driver, name)
        for claim in state.claims
        for name in claim.occupied
        if names.gpu_name_of(name) in device_names
    ]
    allocated += [(allocation.resource, allocation.device) for allocation in state.external_allocations or ()]
    # A virtual machine may have got a virtual function without Kubernetes.
    whole = any(other.parent == gpu.address and other.pci.on_vfio for other in gpus)
    placements = set()
    for resource, device in allocated:
        if any(map(is_gpu_or_its_function, profile.gpus_allocated_as(resource, device, gpus))):
            if key := _partition_key(gpu, device):
                placements.add(key)
            else:
                whole = True
    return PartsInUse(whole, placements)


def _partition_key(gpu: Gpu, device: str) -> tuple[int, int] | None:
    """Find a partition by our name for it, or by its UUID, which device plugins use."""
    if placement := names.mig_placement(device):
        return placement.key
    return next((p.key for p in gpu.partitions if p.uuid and p.uuid in device), None)


def occupied_devices(state: NodeState, profile: VendorProfile) -> list[PreparedDevice]:
    """Return the vendor's devices that prepared claims have without admin access."""
    return [
        device
        for claim in state.claims
        if claim.driver == profile.driver
        for device in claim.devices
        if not device.admin
    ]


def as_device(gpu: Gpu, partition: Partition) -> Gpu:
    return replace(gpu, partition=partition, problem=None)


def existing_devices(gpu: Gpu) -> list[Gpu]:
    """Return the devices that a pod could get with no change to the GPU."""
    if not gpu.problem:
        return [gpu]
    return [as_device(gpu, partition) for partition in gpu.partitions if partition.uuid and gpu.responsive]


def possible_partitions(gpu: Gpu) -> Sequence[Gpu]:
    """Return a device for every placement of every partition profile, whether or not it exists."""
    cached = _placement_cache.get(gpu.address)
    if cached and cached[0] == gpu:
        return cached[1]
    profiles = gpu.partitioning.profiles if gpu.partitioning and gpu.responsive else ()
    devices = [as_device(gpu, partition) for partition in geometry.placements(profiles)]
    _placement_cache[gpu.address] = gpu, devices
    return devices


def partition_by_name(gpu: Gpu, profile: VendorProfile, name: str) -> Gpu | None:
    """Return the GPU's partition with that device name, whether or not it exists."""
    placement = names.mig_placement(name)
    if not (placement and gpu.partitioning):
        return None
    not_yet_created = [
        Partition(partition_profile, placement.first_slice)
        for partition_profile in gpu.partitioning.profiles
        if partition_profile.id == placement.profile_id and placement.first_slice in partition_profile.starts
    ]
    candidates = (as_device(gpu, p) for p in (*gpu.partitions, *not_yet_created) if p.key == placement.key)
    return next((device for device in candidates if profile.device_name(device) == name), None)


def sharing_of(
    state: NodeState, profile: VendorProfile, device: Gpu, desired: DesiredLayout | None
) -> Sharing | None:
    """Return how the GPU's layout, or else the node's device plugin config, shares a GPU or a partition."""
    return resource_rules(state, profile).sharing(device, desired.sharing if desired else None)


def as_reported(state: NodeState, profile: VendorProfile, gpu: Gpu, desired: DesiredLayout | None) -> Gpu:
    """Return a whole GPU as its PhysicalGPU describes it, which is what the node's labels follow from."""
    rules = resource_rules(state, profile)
    layout = desired if desired and not desired.error else _NO_LAYOUT
    is_partitioned = gpu.partitioning and gpu.partitioning.enabled
    devices = [as_device(gpu, partition) for partition in gpu.partitions] if is_partitioned else [gpu]
    sharing = layout.sharing
    if not (sharing or layout.passthrough or gpu.pci.on_vfio) and state.allows(gpu):
        sharing = next(filter(None, map(rules.sharing, devices)), None)
    return replace(gpu, sharing=sharing, passthrough=layout.passthrough, plugin_config=rules.config)


def shared_devices(device: Gpu, sharing: Sharing | None, *, consumable: bool = False) -> list[Gpu]:
    """Return one replica for each share or, with `consumable`, one device that several claims can have."""
    count = sharing.replicas(device.device_memory_mib) if sharing else 0
    if not count:
        return [device]
    if consumable:
        return [replace(device, sharing=sharing, replica=None)]
    return [replace(device, sharing=sharing, replica=number) for number in range(count)]


def is_on_demand(state: NodeState, profile: VendorProfile, gpu: Gpu) -> bool:
    """Return whether claims may repartition the GPU. One with a hand-made partition is left alone."""
    current = gpu.partitioning
    if not (state.config.mig_on_demand and current and gpu.responsive and not gpu.virtual):
        return False
    has_placements = any(partition_profile.starts for partition_profile in current.profiles)
    needs_reset = not current.switchable and (current.changing or not current.enabled)
    if needs_reset or not has_placements or state.operators.manage_partitions(profile.vendor, state.labels):
        return False
    desired = desired_layouts(state, profile).get(gpu.address, _NO_LAYOUT)
    if _may_be_shared(state, profile, desired) or not desired.keeps_partitions:
        return False
    created = state.on_demand_partitions.get(profile.vendor, ())
    return all(profile.device_name(as_device(gpu, partition)) in created for partition in current.partitions)


def all_variants(state: NodeState, profile: VendorProfile, features: SliceFeatures) -> Iterator[Gpu]:
    """Yield the devices of all of the vendor's GPUs, before faults, cordons and filters are applied.

    A GPU that is being repartitioned yields only the partitions that will stay.
    """
    desired_by_address = desired_layouts(state, profile)
    plans = partition_plans(state, profile)
    for scanned in state.gpus.get(profile.vendor, ()):
        gpu = _with_classes(state, scanned)
        desired = desired_by_address.get(gpu.parent or gpu.address, _NO_LAYOUT)
        plan = plans.get(gpu.parent or gpu.address)
        if plan and not plan.is_final:
            devices = [as_device(gpu, partition) for partition in plan.keep]
        elif gpu.pci.on_vfio or (desired.passthrough and not desired.error):
            if features.passthrough and (gpu.pci.on_vfio or not gpu.problem):
                yield from _vfio_variant(gpu)
            continue
        elif features.counters and not _may_be_shared(state, profile, desired):
            devices = _counted_variants(state, profile, gpu)
        else:
            devices = existing_devices(gpu)
        for device in devices:
            if sharing := sharing_of(state, profile, device, desired):
                yield from _shares_left(state, profile, device, sharing, features)
            else:
                yield device


def _may_be_shared(state: NodeState, profile: VendorProfile, desired: DesiredLayout) -> bool:
    config = resource_rules(state, profile).config
    return bool(desired.sharing or (config and config.replicas))


def _with_classes(state: NodeState, gpu: Gpu) -> Gpu:
    if not state.classes:
        return gpu
    labels = state.physical_gpu(gpu).labels
    if not labels:
        return gpu
    return replace(gpu, classes=membership_token(classes_selecting(state.classes, labels)))


def _shares_left(
    state: NodeState, profile: VendorProfile, device: Gpu, sharing: Sharing, features: SliceFeatures
) -> list[Gpu]:
    """The scheduler does not count replicas and amounts of one device against each other, so this does."""
    name = profile.device_name(device)
    occupied = occupied_devices(state, profile)
    taken_replicas = {d.name for d in occupied if d.is_replica and names.base_name(d.name) == name}
    # The scheduler never gives one request a device twice, so only replicas serve `nvidia.com/gpu: 2`.
    consumable = features.capacity and not (taken_replicas or sharing.by_plugin_config)
    shares = shared_devices(device, sharing, consumable=consumable)
    consumed_fraction = sum(d.portion or 1 for d in occupied if d.shared and d.name == name)
    if not (consumed_fraction and shares[0].replica is not None):
        return shares
    total = sharing.shares or (device.device_memory_mib or 0) / (sharing.memory_mib or 1)
    unconsumed = int(round(total * (1 - consumed_fraction), 3))
    free = [replica for replica in shares if profile.device_name(replica) not in taken_replicas]
    withheld = free[max(unconsumed - len(taken_replicas), 0) :]
    return [replica for replica in shares if replica not in withheld]


def _counted_variants(state: NodeState, profile: VendorProfile, gpu: Gpu) -> list[Gpu]:
    """Return all of a GPU's variants at once. Shared counters keep the scheduler from mixing them."""
    current = gpu.partitioning
    can_rebind = state.config.manage_binding and profile.upstream.vfio_device_type
    if current and is_on_demand(state, profile, gpu):
        # The GPU is described as if it had no partitions, so that creating one changes no slice.
        empty = replace(current, enabled=False, changing=False, partitions=())
        counted = replace(gpu, problem=None, partitioning=empty, counted=True)
        devices = []
        if current.switchable:
            devices.append(counted)
            if can_rebind:
                devices += _vfio_variant(counted)
        return [*devices, *possible_partitions(counted)]
    if can_rebind and _vfio_variant(gpu) and not gpu.problem:
        counted = replace(gpu, counted=True)
        return [counted, *_vfio_variant(counted)]
    return existing_devices(gpu)


def _vfio_variant(gpu: Gpu) -> list[Gpu]:
    """The list is empty if the GPU cannot be passed through."""
    return [replace(gpu, problem=None, passthrough=True)] if gpu.pci.iommu and not gpu.vfio_obstacle else []
