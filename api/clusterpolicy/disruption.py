"""A ClusterPolicy's `disruption` section."""

from pydantic import Field

from gpuyard.api.eviction import EvictionRules
from gpuyard.api.fields import CountOrPercent, Model, resolve_count


class Disruption(Model):
    max_unavailable: CountOrPercent = 1
    """How many nodes may be in maintenance, or have had pods evicted and not be settled yet. A percentage
    is of the nodes that have GPUs, rounded up."""
    paused: bool = False
    """Start no maintenance on any further node."""
    cooldown_seconds: int = Field(600, ge=0, le=86400)
    """A node with an unhealthy GPU counts for at least this long."""
    pod_deletion: EvictionRules = EvictionRules()
    """What the policy's own evictions may destroy: those for `health.evictPods`, `nvidia.resetForMigMode`
    and `kernelModule`."""

    def max_unavailable_nodes(self, nodes: int) -> int:
        return resolve_count(self.max_unavailable, nodes)
