"""What a node's state puts on offer. Slices and device plugins are both views of this."""

from collections.abc import Sequence

from gpuyard.api.gpu import Gpu
from gpuyard.api.health import CORDONED_TAINT, UNHEALTHY_TAINT, Taint
from gpuyard.api.modes import Mode
from gpuyard.kube.client import timestamp
from gpuyard.kubeletplugin.holds import ForeignHold, Hold
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.dialect import Dialect


def offer(
    state: NodeState, dialect: Dialect, through: Mode, *, tainted: bool = False
) -> Sequence[Gpu] | None:
    """The GPUs that pods may get that way, with or without the tainted; None while that cannot be told."""
    mode = state.mode_of(dialect.vendor)
    if mode is None or dialect.vendor not in state.gpus or state.foreign is None or state.cordons is None:
        return None
    if mode is Mode.DP and through is Mode.DP and state.sliced is None:
        return None
    if mode is not through or obstacle(state, dialect):
        return []
    withheld = withheld_gpus(state, dialect)
    usable = [gpu for gpu in allowed_gpus(state, dialect) if not gpu.problem and gpu.address not in withheld]
    return [gpu for gpu in usable if tainted or not taints(state, gpu)]


def taints(state: NodeState, gpu: Gpu) -> list[Taint]:
    """One for all of its faults and one for all of its cordons: a device has room for four."""
    found = [Taint(UNHEALTHY_TAINT, f.kind, timestamp(f.since)) for f in state.faults_of(gpu)[:1]]
    return found + [Taint(CORDONED_TAINT, "true", cordon.since) for cordon in state.cordons_on(gpu)[:1]]


def allowed_gpus(state: NodeState, dialect: Dialect) -> list[Gpu]:
    return [gpu for gpu in state.gpus.get(dialect.vendor, ()) if state.rules.allows(gpu)]


def obstacle(state: NodeState, dialect: Dialect) -> str | None:
    """The kubelet does not compare the two ways, so one opens only when the scheduler sees the other shut."""
    mode = state.mode_of(dialect.vendor)
    ours = dialect.stack.resources if mode is Mode.DP else ()
    resources = [name for name in state.advertised if dialect.stack.offers_gpus_as(name) and name not in ours]
    if resources and mode in (Mode.DRA, Mode.DP):
        return f"a device plugin still offers {min(resources)} on this node; waiting for it to stop"
    if mode is Mode.DP and dialect.driver in (state.sliced or ()):
        return f"{dialect.driver} still has slices for this node; waiting for them to go"
    return None


def withheld_gpus(state: NodeState, dialect: Dialect) -> dict[str, ForeignHold | Hold]:
    """GPUs in use that would be taken for free, as their holders know them by another name."""
    through_plugin = state.mode_of(dialect.vendor) is Mode.DP
    withheld: dict[str, ForeignHold | Hold] = {}
    for gpu, hold in foreign_holders(state, dialect):
        name = dialect.plugin_device(gpu) if through_plugin else (dialect.driver, dialect.device_name(gpu))
        if (hold.resource, hold.device) != name:
            withheld[gpu.address] = hold
    for claim in state.claims if through_plugin else ():
        for gpu in state.gpus.get(dialect.vendor, ()):
            if claim.driver == dialect.driver and dialect.device_name(gpu) in claim.occupied:
                withheld[gpu.address] = claim
    return withheld


def foreign_holders(state: NodeState, dialect: Dialect) -> list[tuple[Gpu, ForeignHold]]:
    gpus = state.gpus.get(dialect.vendor, ())
    return [
        (gpu, hold)
        for hold in state.foreign or ()
        for gpu in dialect.held_by(hold.resource, hold.device, gpus)
    ]
