"""What the agent reports of its own work."""

from collections import Counter
from collections.abc import Collection, Iterator

from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.telemetry import Family, Series
from gpuyard.kubeletplugin.allocatable.devices import mode_switch_blocker, stale_claims_by_gpu, withheld_gpus
from gpuyard.kubeletplugin.reporting import Reporting
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

_GPUS = Family("gpuyard_agent_gpus", "gauge", "GPUs on this node.")
_STANDINGS = ("Offered", "Withheld", "Excluded", "Unhealthy", "Cordoned", *map(str, UnavailableReason))

# Under the names of NVSentinel's metadata collector.
_FAILURES = Family("metadata_collector_pod_mapper_failures_total", "counter", "Failures to annotate pods.")
_IN_A_ROW = Family(
    "metadata_collector_pod_mapper_consecutive_failures", "gauge", "Those since the last success."
)
_COLLECTED = Family(
    "metadata_collector_collection_completed_timestamp_seconds",
    "gauge",
    "When the metadata was last collected, or 0.",
)
_SMI_FAILURES = Family("metadata_collector_nvidia_smi_failures_total", "counter", "Failed runs.")


def series(state: NodeState, dialects: Collection[VendorProfile], inventory: Reporting) -> Iterator[Series]:
    for dialect in dialects:
        counts = Counter(_standings(state, dialect))
        yield from ((_GPUS, {"vendor": dialect.vendor, "state": name}, counts[name]) for name in _STANDINGS)
    yield _FAILURES, {}, inventory.pod_tracker.failures
    yield _IN_A_ROW, {}, inventory.pod_tracker.consecutive_failures
    if (file := inventory.metadata).path:
        yield _COLLECTED, {}, file.completed
        yield from ((_SMI_FAILURES, {"command": command}, count) for command, count in file.failures.items())


def _standings(state: NodeState, dialect: VendorProfile) -> Iterator[str]:
    blocked, withheld = (
        mode_switch_blocker(state, dialect),
        {*withheld_gpus(state, dialect), *stale_claims_by_gpu(state, dialect)},
    )
    for gpu in state.gpus.get(dialect.vendor, ()):
        if gpu.problem:
            yield gpu.problem.kind
        elif state.faults_of(gpu):
            yield "Unhealthy"
        elif state.mode is Mode.NONE or not state.allows(gpu):
            yield "Excluded"
        elif state.cordons_on(gpu):
            yield "Cordoned"
        else:
            yield "Withheld" if blocked or gpu.address in withheld else "Offered"
