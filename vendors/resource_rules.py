"""Names a device's extended resource, under a node's MIG strategy and device plugin config."""

from dataclasses import dataclass, replace

from gpuyard.api.modes import MigStrategy
from gpuyard.domain.gpu import Gpu, Sharing
from gpuyard.domain.plugin_config import PluginConfig
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.registry import vendor_profile


@dataclass(frozen=True)
class ResourceRules:
    """What decides the extended resources of one vendor's devices on one node."""

    profile: VendorProfile
    policy_strategy: MigStrategy
    config: PluginConfig | None = None
    has_uniform_partitions: bool = True
    """Whether the node has only partitions of one profile, as the strategy `single` requires."""

    @property
    def strategy(self) -> MigStrategy:
        return (self.config and self.config.mig_strategy) or self.policy_strategy

    def resource_and_id(self, device: Gpu) -> tuple[str, str] | None:
        """Return None if the device has no ID, or if the MIG strategy leaves it out."""
        found = self._before_renaming(device)
        if found and self.config and device.sharing and device.sharing.by_plugin_config:
            return self.config.shared_name(found[0]), found[1]
        return found

    def sharing(self, device: Gpu, from_layout: Sharing | None = None) -> Sharing | None:
        """Return how a GPU or a partition is shared. A GPUPartitionLayout outranks the config."""
        if from_layout or not (self.config and self.config.replicas):
            return from_layout
        found = self._before_renaming(device)
        replicas = self.config.replicas.get(found[0]) if found else None
        return Sharing(replicas, by_plugin_config=True) if replicas else None

    def _before_renaming(self, device: Gpu) -> tuple[str, str] | None:
        found = self.profile.plugin_device(device)
        if not (found and device.partition) or self.strategy is MigStrategy.MIXED:
            return found
        if self.strategy is MigStrategy.SINGLE and self.has_uniform_partitions:
            return self.profile.upstream.class_resource, found[1]
        return None


def reported_resources(gpu: Gpu, policy_strategy: MigStrategy) -> list[str]:
    """Return the extended resources of the GPU that a PhysicalGPU describes, in the order of its devices.

    One GPU does not show whether its node's partitions are uniform, so they are taken to be.
    """
    rules = ResourceRules(vendor_profile(gpu.vendor), policy_strategy, gpu.plugin_config)
    is_partitioned = gpu.partitioning and gpu.partitioning.enabled and not gpu.partitioning.functions
    devices = [replace(gpu, partition=partition) for partition in gpu.partitions] if is_partitioned else [gpu]
    found = (
        rules.resource_and_id(replace(device, sharing=rules.sharing(device, gpu.layout_sharing)))
        for device in devices
    )
    return list(dict.fromkeys(resource for resource, _ in filter(None, found)))
