"""Applies the device plugin config's `failRequestsGreaterThanOne` to the pods that DRA serves."""

from collections import Counter
from collections.abc import Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.names import base_name
from gpuyard.kube.objects import ResourceClaim
from gpuyard.kubeletplugin.allocatable.plugin_config import resource_rules
from gpuyard.kubeletplugin.resourceclaim import AllocationResult
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

_EXTENDED_RESOURCE_ANNOTATION = "resource.kubernetes.io/extended-resource-claim"


def require_one_replica_per_container(
    state: NodeState,
    profile: VendorProfile,
    claim: ResourceClaim,
    results: Sequence[AllocationResult],
    gpus: Sequence[Gpu],
) -> None:
    """The scheduler makes a claim for a pod's extended resources, with a request for each container's."""
    if _EXTENDED_RESOURCE_ANNOTATION not in claim["metadata"].get("annotations", {}):
        return
    rules = resource_rules(state, profile)
    # A running pod's claim may be prepared again after the config has changed.
    is_prepared = any(prepared.uid == claim["metadata"]["uid"] for prepared in state.claims)
    if not (rules.config and rules.config.one_per_container) or is_prepared:
        return
    replicas = Counter(
        result.request
        for result, gpu in zip(results, gpus, strict=True)
        if base_name(result.device) != result.device and rules.sharing(gpu)
    )
    if (most := max(replicas.values(), default=0)) > 1:
        raise GpuyardError(
            f"a container asks for {most} time-sliced replicas, and the device plugin config "
            f"{rules.config.name!r:.80} has failRequestsGreaterThanOne; ask for 1"
        )
