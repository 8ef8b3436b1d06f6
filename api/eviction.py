"""The two settings with which a resource allows the evictions that `kubectl drain` would refuse."""

from gpuyard.api.fields import Model


class EvictionRules(Model):
    force: bool = False
    """Also evict pods that no controller would replace."""
    delete_empty_dir: bool = False
    """Also evict pods that would lose an emptyDir on disk."""
