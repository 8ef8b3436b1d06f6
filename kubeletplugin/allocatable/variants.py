"""The forms in which each card can be had: whole, in parts, in shares, or through VFIO."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpuyard.api.modes import Mode
from gpuyard.domain import gpuclass_membership
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.partitions import geometry, layouts, names, planner
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.domain.partitions.planner import PartitionPlan, PartsInUse
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

_NO_LAYOUT = DesiredLayout("", keeps_partitions=True)
_possible: dict[str, tuple[Gpu, Sequence[Gpu]]] = {}
"""By PCI address. The offer is worked out anew, and compared, at each change of state."""


@dataclass(frozen=True)
class SliceFeatures:
    """What the scheduler can be told. A device plugin has none of these."""

    passthrough: bool = False
    counters: bool = False
    capacity: bool = False


def desired_layouts(state: NodeState, dialect: VendorProfile) -> dict[str, DesiredLayout]:
    """By PCI address. A layout outranks the vendor's label, unless it only shares."""
    label = state.labels.get(dialect.upstream.layout_label or "")
    if not (label or state.layouts) or state.mode_of(dialect.vendor) in (None, Mode.NONE):
        return {}
    cards = [gpu for gpu in state.gpus.get(dialect.vendor, ()) if gpu.type == "gpu"]
    found = dict(dialect.layouts_from_label(label, state.mig_config, cards)) if label else {}
    for at, own in layouts.desired_by_address(
        state.layouts or (), state.labels, cards, dialect.upstream.partition_technology
    ).items():
        shared = replace(
            found.get(at, own), source=own.source, generation=own.generation, sharing=own.sharing
        )
        found[at] = shared if own.keeps_partitions else own
    if not state.config.manage_binding:
        stuck = [
            g.address for g in cards if found.get(g.address, _NO_LAYOUT).passthrough and not g.pci.on_vfio
        ]
        found |= {at: replace(found[at], error="passthrough needs dra.manageBinding") for at in stuck}
    return {g.address: found[g.address] for g in cards if g.address in found and state.allows(g)}


def partition_plans(state: NodeState, dialect: VendorProfile) -> dict[str, PartitionPlan]:
    """For the cards that answer, and of which a shape is asked."""
    wanted = desired_layouts(state, dialect)
    return {
        gpu.address: planner.plan(gpu, wanted[gpu.address], parts_in_use(state, dialect, gpu))
        for gpu in state.gpus.get(dialect.vendor, ())
        if gpu.address in wanted and gpu.responsive
    }


def parts_in_use(state: NodeState, dialect: VendorProfile, card: Gpu) -> PartsInUse:
    gpus = state.gpus[dialect.vendor]
    # After a reboot, a claim may name a virtual function that waits for the layout.
    ours = {dialect.device_name(gpu) for gpu in gpus if card.address in (gpu.address, gpu.parent)}
    held = [(h.driver, name) for h in state.claims for name in h.occupied if names.gpu_name_of(name) in ours]
    held += [(hold.resource, hold.device) for hold in state.external_allocations or ()]
    # A virtual machine may have got a function without Kubernetes.
    whole, places = any(g.parent == card.address and g.pci.on_vfio for g in gpus), set[tuple[int, int]]()
    for resource, device in held:
        if any(
            card.address in (gpu.address, gpu.parent)
            for gpu in dialect.gpus_allocated_as(resource, device, gpus)
        ):
            by_uuid = (p.key for p in card.partitions if p.uuid and p.uuid in device)
            key = place.key if (place := names.mig_placement(device)) else next(by_uuid, None)
            whole, places = whole or not key, places | ({key} if key else set())
    return PartsInUse(whole, places)


def as_device(card: Gpu, partition: Partition) -> Gpu:
    return replace(card, partition=partition, problem=None)


def existing_devices(card: Gpu) -> list[Gpu]:
    """What a pod can be given as the card is now."""
    return (
        [as_device(card, p) for p in card.partitions if p.uuid and card.responsive]
        if card.problem
        else [card]
    )


def possible_partitions(card: Gpu) -> Sequence[Gpu]:
    """Its placements, whether or not they exist."""
    if not (known := _possible.get(card.address)) or known[0] != card:
        profiles = card.partitioning.profiles if card.partitioning and card.responsive else ()
        known = _possible[card.address] = card, [as_device(card, p) for p in geometry.placements(profiles)]
    return known[1]


def partition_by_name(card: Gpu, dialect: VendorProfile, name: str) -> Gpu | None:
    """The partition of that name, whether or not it exists."""
    place, profiles = names.mig_placement(name), card.partitioning.profiles if card.partitioning else ()
    if not place:
        return None
    unmade = (
        Partition(p, place.first_slice)
        for p in profiles
        if p.id == place.profile_id and place.first_slice in p.starts
    )
    devices = (as_device(card, p) for p in (*card.partitions, *unmade) if p.key == place.key)
    return next((device for device in devices if dialect.device_name(device) == name), None)


def shared_devices(device: Gpu, shape: DesiredLayout | None, *, consumable: bool = False) -> list[Gpu]:
    """One that several claims can have, or else a replica for each."""
    if not (shape and shape.sharing and (count := shape.sharing.replicas(device.device_memory_mib))):
        return [device]
    return [
        replace(device, sharing=shape.sharing, replica=n) for n in ([None] if consumable else range(count))
    ]


def is_on_demand(state: NodeState, dialect: VendorProfile, card: Gpu) -> bool:
    """A partition that no claim of ours has made is somebody's own, and the card is then left to it."""
    parts = card.partitioning
    if not (state.config.mig_on_demand and parts and card.responsive and not card.virtual):
        return False
    if not (any(profile.starts for profile in parts.profiles) and (parts.enabled or parts.switchable)):
        return False
    shape = desired_layouts(state, dialect).get(card.address, _NO_LAYOUT)
    if (parts.changing and not parts.switchable) or shape.sharing or not shape.keeps_partitions:
        return False
    made = state.on_demand_partitions.get(dialect.vendor, ())
    return all(dialect.device_name(as_device(card, partition)) in made for partition in parts.partitions)


def all_variants(state: NodeState, dialect: VendorProfile, features: SliceFeatures) -> Iterator[Gpu]:
    """A card that is on its way to another shape gives only the partitions that will stay."""
    wanted, planned = desired_layouts(state, dialect), partition_plans(state, dialect)
    for gpu in state.gpus.get(dialect.vendor, ()):
        shape, plan = wanted.get(card := gpu.parent or gpu.address), planned.get(card)
        if state.classes and (entry := state.physical_gpu(gpu)).labels:
            gpu = replace(
                gpu,
                classes=gpuclass_membership.membership_token(
                    gpuclass_membership.classes_selecting(state.classes, entry.labels)
                ),
            )
        if plan and not plan.is_final:
            devices = [as_device(gpu, partition) for partition in plan.keep]
        elif gpu.pci.on_vfio or (shape and shape.passthrough and not shape.error):
            yield from (
                _vfio_variant(gpu) if features.passthrough and (gpu.pci.on_vfio or not gpu.problem) else ()
            )
            continue
        elif features.counters and not (shape and shape.sharing):
            devices = _counted_variants(state, dialect, gpu)
        else:
            devices = existing_devices(gpu)
        if shape and shape.sharing:
            devices = [share for d in devices for share in _shares_left(state, dialect, d, shape, features)]
        yield from devices


def _shares_left(
    state: NodeState, dialect: VendorProfile, device: Gpu, shape: DesiredLayout, features: SliceFeatures
) -> list[Gpu]:
    """The scheduler does not count replicas and amounts of one device against each other, so this does."""
    name = dialect.device_name(device)
    held = [d for hold in state.claims if hold.driver == dialect.driver for d in hold.devices if not d.admin]
    held_replicas = {d.name for d in held if d.is_replica and names.base_name(d.name) == name}
    found = shared_devices(device, shape, consumable=features.capacity and not held_replicas)
    used = sum(d.portion or 1 for d in held if d.shared and d.name == name)
    if not (used and shape.sharing and found[0].replica is not None):
        return found
    room = shape.sharing.shares or (device.device_memory_mib or 0) / (shape.sharing.memory_mib or 1)
    left = int(round(room * (1 - used), 3))
    free = [replica for replica in found if dialect.device_name(replica) not in held_replicas]
    withheld = free[max(left - len(held_replicas), 0) :]
    return [replica for replica in found if replica not in withheld]


def _counted_variants(state: NodeState, dialect: VendorProfile, gpu: Gpu) -> list[Gpu]:
    """All at once, with counters to keep them apart."""
    parts, rebinds = gpu.partitioning, state.config.manage_binding and dialect.upstream.vfio_device_type
    if parts and is_on_demand(state, dialect, gpu):
        # As if it had none, so that making one changes no slice.
        idle = replace(parts, enabled=False, changing=False, partitions=())
        card = replace(gpu, problem=None, partitioning=idle, counted=True)
        whole = [card, *(_vfio_variant(card) if rebinds else ())]
        return [*(whole if parts.switchable else ()), *possible_partitions(card)]
    if rebinds and _vfio_variant(gpu) and not gpu.problem:
        return [card := replace(gpu, counted=True), *_vfio_variant(card)]
    return existing_devices(gpu)


def _vfio_variant(gpu: Gpu) -> list[Gpu]:
    return [replace(gpu, problem=None, passthrough=True)] if gpu.pci.iommu and not gpu.vfio_obstacle else []
