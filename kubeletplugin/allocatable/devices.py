"""What a node's state puts on offer. Slices and device plugins are both views of this."""

from collections.abc import Sequence

from gpuyard.api.health import CORDONED_TAINT, UNHEALTHY_TAINT
from gpuyard.api.maintenance import agent_maintenance_mode
from gpuyard.api.modes import MigStrategy, Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import DeviceTaint
from gpuyard.domain.partitions.geometry import uniform_partitions
from gpuyard.domain.partitions.names import base_name, gpu_name_of, overlap
from gpuyard.kube.client import timestamp
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.variants import SliceFeatures
from gpuyard.kubeletplugin.allocations import ExternalAllocation, PreparedClaim
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

_NO_FEATURES = SliceFeatures()


def allocatable_devices(
    state: NodeState,
    dialect: VendorProfile,
    through: Mode,
    features: SliceFeatures = _NO_FEATURES,
    *,
    tainted: bool = False,
) -> Sequence[Gpu] | None:
    """The devices that pods may get that way; None while that cannot be told. `tainted` adds those."""
    mode = state.mode_of(dialect.vendor)
    if mode is None or dialect.vendor not in state.gpus or not state.has_synced:
        return None
    if mode is Mode.DP and through is Mode.DP and state.drivers_with_slices is None:
        return None
    if (
        mode is not through
        or mode_switch_blocker(state, dialect)
        or agent_maintenance_mode(state.labels, dialect.vendor)
    ):
        return []
    withheld = withheld_gpus(state, dialect)
    allowed = [g for g in allowed_gpus(state, dialect) if withheld.keys().isdisjoint((g.address, g.parent))]
    open_ = {gpu.address for gpu in allowed}
    # A card's taint may be that of only one of its partitions.
    doubtful = () if tainted else {gpu.address for gpu in allowed if taints(state, gpu)}
    devices = [
        gpu
        for gpu in variants.all_variants(state, dialect, features)
        if gpu.pci.address in open_ and not (gpu.pci.address in doubtful and taints(state, gpu))
    ]
    return _without_uncounted_overlaps(state, dialect, devices)


def _without_uncounted_overlaps(state: NodeState, dialect: VendorProfile, devices: list[Gpu]) -> list[Gpu]:
    """The scheduler counts only an allocated claim whose device is on offer as it was. We count the rest."""
    held = [d for hold in state.claims if hold.driver == dialect.driver for d in hold.devices if not d.admin]
    cards = {gpu_name_of(d.name) for d in held}
    near = {g.address for g in state.gpus[dialect.vendor] if dialect.device_name(g) in cards} if held else ()
    named = {dialect.device_name(gpu): gpu for gpu in devices if gpu.pci.address in near}
    # `forms` has already left out as many replicas as the claims for an amount of that device have taken.
    replicated = {base_name(name) for name, gpu in named.items() if gpu.replica is not None}
    held = [d for d in held if not (d.shared and d.name in replicated)]
    uncounted = [d.name for d in held if d.name not in named or named[d.name].consumable != d.shared]
    uncounted += [name for name, _ in _stale_devices(state, dialect)]
    if not uncounted:
        return devices
    return [
        gpu
        for gpu in devices
        for name in [dialect.device_name(gpu)]
        if not any(
            overlap(name, own) or gpu_name_of(own) == parent_name(state, dialect, gpu) for own in uncounted
        )
    ]


def _stale_devices(state: NodeState, dialect: VendorProfile) -> list[tuple[str, PreparedClaim]]:
    """A device that is shared by capacity is not among them, since a prepare does not refuse it."""
    stale = [h for h in state.claims if h.driver == dialect.driver and h.key in (state.stale_claims or ())]
    return [(d.name, hold) for hold in stale for d in hold.devices if not (d.admin or d.shared)]


def stale_claims_by_gpu(state: NodeState, dialect: VendorProfile) -> dict[str, PreparedClaim]:
    """By PCI address, the stale claims that keep a GPU, or a part of one, from being offered."""
    holds = {gpu_name_of(name): hold for name, hold in _stale_devices(state, dialect)}
    gpus = state.gpus.get(dialect.vendor, ()) if holds else ()
    return {gpu.address: holds[name] for gpu in gpus if (name := dialect.device_name(gpu)) in holds}


def parent_name(state: NodeState, dialect: VendorProfile, gpu: Gpu) -> str | None:
    """A virtual function's own name does not tell."""
    cards = state.gpus.get(dialect.vendor, ()) if gpu.parent else ()
    return next((dialect.device_name(card) for card in cards if card.address == gpu.parent), None)


def plugin_device(state: NodeState, dialect: VendorProfile, gpu: Gpu) -> tuple[str, str] | None:
    """Its resource and ID under the node's strategy, if it has any."""
    named, strategy = dialect.plugin_device(gpu), state.config.mig_strategy
    if not (named and gpu.partition) or strategy is MigStrategy.MIXED:
        return named
    same = strategy is MigStrategy.SINGLE and uniform_partitions(allowed_gpus(state, dialect))
    return (dialect.upstream.class_resource, named[1]) if same else None


def taints(state: NodeState, gpu: Gpu) -> list[DeviceTaint]:
    """One for all of its faults and one for all of its cordons: a device has room for four."""
    found = [DeviceTaint(UNHEALTHY_TAINT, f.kind, timestamp(f.since)) for f in state.faults_of(gpu)[:1]]
    return found + [DeviceTaint(CORDONED_TAINT, "true", cordon.since) for cordon in state.cordons_on(gpu)[:1]]


def allowed_gpus(state: NodeState, dialect: VendorProfile) -> list[Gpu]:
    return [gpu for gpu in state.gpus.get(dialect.vendor, ()) if state.allows(gpu)]


def mode_switch_blocker(state: NodeState, dialect: VendorProfile) -> str | None:
    """The kubelet does not compare the two ways, so one opens only when the scheduler sees the other shut."""
    mode = state.mode_of(dialect.vendor)
    ours = dialect.upstream.gpu_resources if mode is Mode.DP else ()
    resources = [
        name
        for name in state.allocatable_resources
        if dialect.upstream.is_gpu_resource(name) and name not in ours
    ]
    resources = [name for name in resources if not (ours and dialect.upstream.is_partition_resource(name))]
    if resources and mode in (Mode.DRA, Mode.DP):
        return f"a device plugin still offers {min(resources)} on this node; waiting for it to stop"
    if mode is Mode.DP and dialect.driver in (state.drivers_with_slices or ()):
        return f"{dialect.driver} still has slices for this node; waiting for them to go"
    return None


def withheld_gpus(state: NodeState, dialect: VendorProfile) -> dict[str, ExternalAllocation | PreparedClaim]:
    """GPUs in use that would be taken for free, as their holders know them by another name."""
    through_plugin = state.mode_of(dialect.vendor) is Mode.DP
    withheld: dict[str, ExternalAllocation | PreparedClaim] = {}
    shapes = variants.desired_layouts(state, dialect) if state.external_allocations else {}
    for gpu, hold in externally_allocated_gpus(state, dialect):
        names = [
            plugin_device(state, dialect, own)
            if through_plugin
            else (dialect.driver, dialect.device_name(own))
            for device in (gpu, *variants.existing_devices(gpu))
            for own in variants.shared_devices(device, shapes.get(gpu.parent or gpu.address))
        ]
        if (hold.resource, hold.device) not in names:
            withheld[gpu.address] = hold
    for claim in state.claims if through_plugin else ():
        for gpu in state.gpus.get(dialect.vendor, ()):
            if claim.driver == dialect.driver and dialect.device_name(gpu) in map(
                gpu_name_of, claim.occupied
            ):
                withheld[gpu.address] = claim
    return withheld


def externally_allocated_gpus(
    state: NodeState, dialect: VendorProfile
) -> list[tuple[Gpu, ExternalAllocation]]:
    gpus = state.gpus.get(dialect.vendor, ())
    return [
        (gpu, hold)
        for hold in state.external_allocations or ()
        for gpu in dialect.gpus_allocated_as(hold.resource, hold.device, gpus)
    ]


# A pod that the scheduler placed just before the slices went gets this long to take its GPU.
STRAGGLER_SECONDS = 2
