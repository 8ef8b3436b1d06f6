"""How much of a card a pod has."""

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.partitions import names
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocations import PodDevice, PreparedDevice
from gpuyard.kubeletplugin.journal.store import Fallback
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile


def claims_of(state: NodeState, use: PodDevice) -> list[str]:
    """Their names."""
    listed = state.usage.containers if state.usage else ()
    return sorted({claim for own, _, claim in listed if own == use and claim})


def share_of_gpu(
    state: NodeState, dialect: VendorProfile, use: PodDevice, gpu: Gpu, card: Gpu, shape: DesiredLayout | None
) -> float | Fallback | None:
    """`gpu` is the card, or one of its virtual functions. None while that cannot be told.

    The device that the pod was given decides, since a layout may have changed under the pod.
    """
    if state.layouts is None or not card.responsive:
        return None
    parts, partition = card.partitioning, partition_of(card, use.device)
    size = 1.0
    if partition and parts and parts.total_slices:
        size = (partition.slices_used or partition.profile.slices) / parts.total_slices
    elif gpu.parent and parts and parts.functions:
        size = 1 / len(parts.functions)
    device = variants.as_device(card, partition) if partition else gpu

    def is_the_pods(form: Gpu) -> bool:
        plugin_device = dialect.plugin_device(form)
        return use.device in (dialect.device_name(form), plugin_device and plugin_device[1])

    held = _held_devices(state, use)
    if consumed := sum(held_device.portion or 0 for held_device in held):
        return round(size * consumed, 6)
    if not is_the_pods(device):
        if any(map(is_the_pods, replicas := variants.shared_devices(device, shape))):
            return round(size / len(replicas), 6)
        # It may be a share of a layout that has gone, and then keeps the size that it had.
        return Fallback(round(size, 6))
    # Under DRA a part of a device's capacity has the name of the whole, and only the claim tells which it is.
    if use.resource == dialect.driver and not held and shape and shape.sharing:
        return None
    return round(size, 6)


def _held_devices(state: NodeState, use: PodDevice) -> list[PreparedDevice]:
    namespace, _, pod = use.pod.partition("/")
    claims = claims_of(state, use)
    return [
        device
        for hold in state.claims
        if hold.namespace == namespace and (hold.name in claims if claims else pod in hold.pods)
        for device in hold.devices
        if device.name == use.device
    ]


def partition_of(card: Gpu, device: str) -> Partition | None:
    place, profiles = names.mig_placement(device), card.partitioning.profiles if card.partitioning else ()
    known = [p for p in card.partitions if (p.key == place.key if place else p.uuid and p.uuid in device)]
    unmade = [
        Partition(profile, place.first_slice)
        for profile in profiles
        if place and profile.id == place.profile_id
    ]
    return next(iter(known + unmade), None)
