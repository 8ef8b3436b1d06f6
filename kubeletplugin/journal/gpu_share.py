"""Works out what fraction of a GPU a pod has, for its GPU-hours."""

from collections.abc import Iterable

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.partitions import names
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocations import PodDevice, PreparedDevice
from gpuyard.kubeletplugin.journal.store import Fallback, OpenEntries
from gpuyard.kubeletplugin.journal.utilization import Consumer
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile


def claim_names(state: NodeState, pod_device: PodDevice) -> list[str]:
    """Return the names of the claims through which the pod has the device."""
    containers = state.usage.containers if state.usage else ()
    return sorted({claim for device, _, claim in containers if device == pod_device and claim})


def share_of_gpu(
    state: NodeState,
    profile: VendorProfile,
    pod_device: PodDevice,
    gpu: Gpu,
    whole_gpu: Gpu,
    layout: DesiredLayout | None,
) -> float | Fallback | None:
    """Return the pod's fraction of `whole_gpu`, or None while that is unknown.

    `gpu` is `whole_gpu` or one of its virtual functions. The device that the pod was given decides, because
    the layout may have changed since the pod started.
    """
    if state.layouts is None or not whole_gpu.responsive:
        return None
    partitioning = whole_gpu.partitioning
    partition = partition_of(whole_gpu, pod_device.device)
    size = 1.0
    if partition and partitioning and partitioning.total_slices:
        size = (partition.slices_used or partition.profile.slices) / partitioning.total_slices
    elif gpu.parent and partitioning and partitioning.functions:
        size = 1 / len(partitioning.functions)

    prepared = _prepared_devices(state, pod_device)
    consumed = sum(device.portion or 0 for device in prepared)
    if consumed:
        return round(size * consumed, 6)

    def is_pod_device(variant: Gpu) -> bool:
        plugin_device = profile.plugin_device(variant)
        return pod_device.device in (profile.device_name(variant), plugin_device and plugin_device[1])

    unshared = variants.as_device(whole_gpu, partition) if partition else gpu
    if not is_pod_device(unshared):
        replicas = variants.shared_devices(unshared, variants.sharing_of(state, profile, unshared, layout))
        if any(map(is_pod_device, replicas)):
            return round(size / len(replicas), 6)
        # A replica of a layout or a config that has gone keeps the size that it had.
        return Fallback(round(size, 6))
    # Under DRA, a part of a device's capacity has the whole device's name. Only the claim has the amount.
    if pod_device.resource == profile.driver and not prepared and layout and layout.sharing:
        return None
    return round(size, 6)


def partition_of(gpu: Gpu, device: str) -> Partition | None:
    """Return the partition that a DRA device's name or a device plugin's ID means. It need not exist yet."""
    placement = names.mig_placement(device)
    if not placement:
        return next((part for part in gpu.partitions if part.uuid and part.uuid in device), None)
    for partition in gpu.partitions:
        is_other_part = partition.slices_used and placement.compute_id not in (None, str(partition.ids[-1]))
        if partition.key == placement.key and not is_other_part:
            return partition
    for partition_profile in gpu.partitioning.profiles if gpu.partitioning else ():
        if partition_profile.id == placement.profile_id:
            return Partition(partition_profile, placement.first_slice)
    return None


def partition_shares(gpus: Iterable[Gpu], allocations: OpenEntries) -> dict[Consumer, dict[int, float]]:
    """Return the fraction of a GPU that each pod has in each of its partitions, by the partition's first ID.

    `allocations` are the journal's open entries of the kind `hold`.
    """
    partitioned = {gpu.address: gpu for gpu in gpus if gpu.partitions}
    shares: dict[Consumer, dict[int, float]] = {}
    for allocation in allocations.values():
        gpu = partitioned.get(allocation["slot"])
        partition = partition_of(gpu, allocation["device"]) if gpu else None
        portion = allocation["portion"]
        portion = portion.value if isinstance(portion, Fallback) else portion
        if partition and partition.ids and isinstance(portion, float):
            of_pod = shares.setdefault((allocation["slot"], allocation["pod"]), {})
            of_pod[partition.ids[0]] = of_pod.get(partition.ids[0], 0) + portion
    return shares


def _prepared_devices(state: NodeState, pod_device: PodDevice) -> list[PreparedDevice]:
    namespace, _, pod = pod_device.pod.partition("/")
    listed_claims = claim_names(state, pod_device)
    devices = []
    for claim in state.claims:
        is_pods_claim = claim.name in listed_claims if listed_claims else pod in claim.pods
        if claim.namespace == namespace and is_pods_claim:
            devices += [device for device in claim.devices if device.name == pod_device.device]
    return devices
