"""A ClusterPolicy's `disruption` section."""

from pydantic import Field

from gpuyard.api.eviction import EvictionRules
from gpuyard.api.fields import CountOrPercent, Model, resolve_count


class Disruption(Model):
    max_unavailable: CountOrPercent = 1
    """The number of nodes that may be disrupted at the same time. A node counts while it is in maintenance,
    and after an eviction until it has settled. A percentage is of the nodes that have GPUs, rounded up.
    """
    paused: bool = False
    """Start maintenance on no further node. Maintenance that has already started goes on."""
    cooldown_seconds: int = Field(600, ge=0, le=86400)
    """The least time for which a node counts against `maxUnavailable` after pods were evicted from an
    unhealthy GPU on it.
    """
    pod_deletion: EvictionRules = EvictionRules()
    """Which pods may be evicted by the policy's own evictions, which are those for `health.evictPods`,
    `nvidia.resetForMigMode` and `kernelModule`.
    """

    def max_unavailable_nodes(self, nodes: int) -> int:
        """Return `maxUnavailable` as a number of nodes, in a cluster with that many GPU nodes."""
        return resolve_count(self.max_unavailable, nodes)
