"""`gpuyard_agent_gpus`: how many of the node's GPUs are advertised, and why the others are not."""

from collections import Counter
from collections.abc import Collection, Iterator

from prometheus_client.core import GaugeMetricFamily

from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.kubeletplugin.allocatable.devices import mode_switch_blocker, stale_claims_by_gpu, withheld_gpus
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

_GPU_STATES = ("Offered", "Withheld", "Excluded", "Unhealthy", "Cordoned", *map(str, UnavailableReason))


def gpu_counts(state: NodeState, profiles: Collection[VendorProfile]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(
        "gpuyard_agent_gpus", "The GPUs on this node, by vendor and state.", labels=["vendor", "state"]
    )
    for profile in profiles:
        counts = Counter(_gpu_states(state, profile))
        for gpu_state in _GPU_STATES:
            family.add_metric([profile.vendor, gpu_state], counts[gpu_state])
    return family


def _gpu_states(state: NodeState, profile: VendorProfile) -> Iterator[str]:
    """Yield the state of each of the vendor's GPUs."""
    all_withheld = bool(mode_switch_blocker(state, profile))
    withheld = {*withheld_gpus(state, profile), *stale_claims_by_gpu(state, profile)}
    for gpu in state.gpus.get(profile.vendor, ()):
        if gpu.problem:
            yield gpu.problem.kind
        elif state.faults_of(gpu):
            yield "Unhealthy"
        elif state.mode is Mode.NONE or not state.allows(gpu):
            yield "Excluded"
        elif state.cordons_on(gpu):
            yield "Cordoned"
        elif all_withheld or gpu.address in withheld:
            yield "Withheld"
        else:
            yield "Offered"
