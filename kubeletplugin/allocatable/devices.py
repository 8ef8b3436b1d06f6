"""Decides which devices the node advertises. The ResourceSlices and the device plugin both follow this."""

from collections.abc import Sequence

from gpuyard.api.health import CORDONED_TAINT, UNHEALTHY_TAINT
from gpuyard.api.maintenance import agent_maintenance_mode
from gpuyard.api.modes import Mode
from gpuyard.api.timestamps import timestamp
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import DeviceTaint
from gpuyard.domain.partitions.names import base_name, gpu_name_of, overlap
from gpuyard.domain.plugin_config import SHARED_SUFFIX
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.plugin_config import resource_rules
from gpuyard.kubeletplugin.allocatable.variants import SliceFeatures
from gpuyard.kubeletplugin.allocations import ExternalAllocation, PreparedClaim
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

STRAGGLER_SECONDS = 2
"""A pod that was scheduled just before its device was withdrawn gets this long to claim the device."""

_NO_FEATURES = SliceFeatures()


def allocatable_devices(
    state: NodeState,
    profile: VendorProfile,
    through: Mode,
    features: SliceFeatures = _NO_FEATURES,
    *,
    tainted: bool = False,
) -> Sequence[Gpu] | None:
    """Return the devices to advertise in the mode `through`, or None until the state has been read.

    With `tainted`, unhealthy and cordoned devices are included.
    """
    mode = state.mode_of(profile.vendor)
    if mode is None or profile.vendor not in state.gpus or not state.has_synced:
        return None
    if mode is Mode.DP and through is Mode.DP and state.drivers_with_slices is None:
        return None
    if mode is not through or mode_switch_blocker(state, profile):
        return []
    if agent_maintenance_mode(state.labels, profile.vendor):
        return []
    withheld = withheld_gpus(state, profile)
    allowed = [
        gpu
        for gpu in allowed_gpus(state, profile)
        if gpu.address not in withheld and gpu.parent not in withheld
    ]
    allowed_addresses = {gpu.address for gpu in allowed}
    # A GPU's fault may affect only one of its partitions, so each device of such a GPU is checked.
    addresses_to_check = set() if tainted else {gpu.address for gpu in allowed if taints(state, gpu)}
    devices = [
        device
        for device in variants.all_variants(state, profile, features)
        if device.pci.address in allowed_addresses
        and not (device.pci.address in addresses_to_check and taints(state, device))
    ]
    return _without_uncounted_overlaps(state, profile, devices)


def _without_uncounted_overlaps(state: NodeState, profile: VendorProfile, devices: list[Gpu]) -> list[Gpu]:
    """Drop the devices that overlap a prepared claim that the scheduler does not count against them."""
    uncounted = _uncounted_device_names(state, profile, devices)
    if not uncounted:
        return devices

    def is_free(device: Gpu) -> bool:
        name = profile.device_name(device)
        parent = parent_name(state, profile, device)
        return not any(overlap(name, taken) or gpu_name_of(taken) == parent for taken in uncounted)

    return list(filter(is_free, devices))


def _uncounted_device_names(state: NodeState, profile: VendorProfile, devices: list[Gpu]) -> list[str]:
    """The scheduler counts a claim only while it is allocated and its device is advertised in that form."""
    prepared = variants.occupied_devices(state, profile)
    if not prepared:
        return []
    gpu_names = {gpu_name_of(device.name) for device in prepared}
    addresses = {gpu.address for gpu in state.gpus[profile.vendor] if profile.device_name(gpu) in gpu_names}
    advertised = {
        profile.device_name(device): device for device in devices if device.pci.address in addresses
    }
    replicated = {base_name(name) for name, device in advertised.items() if device.replica is not None}
    uncounted = [name for name, _ in _stale_devices(state, profile)]
    for device in prepared:
        if device.shared and device.name in replicated:
            continue  # `variants` has already left out as many replicas as such claims have taken.
        if device.name not in advertised or advertised[device.name].consumable != device.shared:
            uncounted.append(device.name)
    return uncounted


def _stale_devices(state: NodeState, profile: VendorProfile) -> list[tuple[str, PreparedClaim]]:
    """Return the stale claims' devices, except those shared by capacity, which a prepare does not refuse."""
    return [
        (device.name, claim)
        for claim in state.claims
        if claim.driver == profile.driver and claim.key in (state.stale_claims or ())
        for device in claim.devices
        if not (device.admin or device.shared)
    ]


def stale_claims_by_gpu(state: NodeState, profile: VendorProfile) -> dict[str, PreparedClaim]:
    """Return the stale claims that keep a GPU, or a part of one, from being advertised, by PCI address."""
    claims = {gpu_name_of(name): claim for name, claim in _stale_devices(state, profile)}
    if not claims:
        return {}
    addresses = {profile.device_name(gpu): gpu.address for gpu in state.gpus.get(profile.vendor, ())}
    return {address: claims[name] for name, address in addresses.items() if name in claims}


def parent_name(state: NodeState, profile: VendorProfile, gpu: Gpu) -> str | None:
    """Return the device name of a virtual function's GPU, which the function's own name does not give."""
    if gpu.parent:
        for other in state.gpus.get(profile.vendor, ()):
            if other.address == gpu.parent:
                return profile.device_name(other)
    return None


def plugin_device(state: NodeState, profile: VendorProfile, gpu: Gpu) -> tuple[str, str] | None:
    """Return the device's extended resource and ID, or None if the node's MIG strategy leaves it out."""
    return resource_rules(state, profile).resource_and_id(gpu)


def taints(state: NodeState, gpu: Gpu) -> list[DeviceTaint]:
    """Return one taint for all of the device's faults and one for all its cordons. Kubernetes allows four."""
    found = []
    if faults := state.faults_of(gpu):
        found.append(DeviceTaint(UNHEALTHY_TAINT, faults[0].kind, timestamp(faults[0].since)))
    if cordons := state.cordons_on(gpu):
        found.append(DeviceTaint(CORDONED_TAINT, "true", cordons[0].since))
    return found


def allowed_gpus(state: NodeState, profile: VendorProfile) -> list[Gpu]:
    return [gpu for gpu in state.gpus.get(profile.vendor, ()) if state.allows(gpu)]


def mode_switch_blocker(state: NodeState, profile: VendorProfile) -> str | None:
    """Return what the node's mode has to wait for before it advertises anything.

    The kubelet does not check DRA allocations against those of device plugins. So that no GPU is allocated
    twice, one mode starts only once the other's resources have left the API server.
    """
    mode = state.mode_of(profile.vendor)
    upstream = profile.upstream
    blocking = [name for name in state.allocatable_resources if upstream.is_gpu_resource(name)]
    if mode is Mode.DP:  # Our own device plugin advertises these.
        own = set(upstream.gpu_resources)
        if state.plugin_configs is not None:  # Any of the configs may have renamed them a moment ago.
            own |= {name + SHARED_SUFFIX for name in upstream.gpu_resources}
        blocking = [name for name in blocking if name not in own and not upstream.is_partition_resource(name)]
    if blocking and mode in (Mode.DRA, Mode.DP):
        return f"a device plugin still advertises {min(blocking)} on this node; waiting for it to stop"
    if mode is Mode.DP and profile.driver in (state.drivers_with_slices or ()):
        return f"{profile.driver} still has slices for this node; waiting for them to go"
    return None


def withheld_gpus(state: NodeState, profile: VendorProfile) -> dict[str, ExternalAllocation | PreparedClaim]:
    """Return the GPUs that are in use under a name that we do not advertise, and so would look free."""
    in_plugin_mode = state.mode_of(profile.vendor) is Mode.DP
    layouts = variants.desired_layouts(state, profile) if state.external_allocations else {}

    def is_advertised(gpu: Gpu, allocation: ExternalAllocation) -> bool:
        for device in (gpu, *variants.existing_devices(gpu)):
            sharing = variants.sharing_of(state, profile, device, layouts.get(gpu.parent or gpu.address))
            if in_plugin_mode and sharing and sharing.by_plugin_config:
                # A time slice promises nothing, so one from an earlier count or name keeps no other pod out.
                if profile.is_replica_id(allocation.device, device):
                    return True
                continue
            for share in variants.shared_devices(device, sharing):
                name = (
                    plugin_device(state, profile, share)
                    if in_plugin_mode
                    else (profile.driver, profile.device_name(share))
                )
                if name == (allocation.resource, allocation.device):
                    return True
        return False

    withheld: dict[str, ExternalAllocation | PreparedClaim] = {}
    for gpu, allocation in externally_allocated_gpus(state, profile):
        if not is_advertised(gpu, allocation):
            withheld[gpu.address] = allocation
    if in_plugin_mode:
        for claim in state.claims:
            gpu_names = set(map(gpu_name_of, claim.occupied)) if claim.driver == profile.driver else set()
            for gpu in state.gpus.get(profile.vendor, ()):
                if profile.device_name(gpu) in gpu_names:
                    withheld[gpu.address] = claim
    return withheld


def externally_allocated_gpus(
    state: NodeState, profile: VendorProfile
) -> list[tuple[Gpu, ExternalAllocation]]:
    gpus = state.gpus.get(profile.vendor, ())
    return [
        (gpu, allocation)
        for allocation in state.external_allocations or ()
        for gpu in profile.gpus_allocated_as(allocation.resource, allocation.device, gpus)
    ]
