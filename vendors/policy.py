"""What a ClusterPolicy says about one vendor.

Some of the policy's sections belong to one vendor, under the names that the vendor's own operator gave them.
A vendor's optional module `profile/policy.py` reads those, so that the controller does not have to know them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gpuyard.api.clusterpolicy.monitoring import VendorDaemon
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import ByPath, MigStrategy, Mode

NO_DP_NODE = "no node is in dp mode"
NO_DRA_NODE = "no node is in dra mode"


@dataclass(frozen=True)
class VendorSettings:
    """The defaults apply to a vendor that has no section in the policy."""

    allow_ids: Sequence[str] = ()
    """If there are any, only the GPUs with these PCI device IDs are advertised."""
    deny_ids: Sequence[str] = ()
    by_path_mode: ByPath | None = None
    allow_mps: bool = False
    mig_strategy: MigStrategy | None = None
    """How the vendor's partitions are advertised as extended resources, if the policy chooses that."""
    layout_config_map: str | None = None
    """A ConfigMap that defines more values for the vendor's layout label."""
    plugin_config_map: str | None = None
    """A ConfigMap with configs in the format of the vendor's device plugin."""
    exporter: VendorDaemon | None = None
    """The section of the vendor's own metrics exporter, if the policy deploys that exporter."""
    exporter_metric_names: bool | None = None
    """Whether the agent is told to serve that exporter's metric names. None leaves it to the default."""

    @property
    def hides_exporter_metric_names(self) -> bool:
        """By default they are hidden beside the exporter itself, where each GPU would be counted twice."""
        if self.exporter_metric_names is None:
            return self.exporter is not None
        return not self.exporter_metric_names


class VendorPolicy(Protocol):
    """The functions of a vendor's module `profile/policy.py`."""

    def settings(self, spec: PolicySpec) -> VendorSettings: ...

    def ignored_fields(self, spec: PolicySpec, modes: Collection[Mode]) -> Mapping[str, str]:
        """Return why each of the vendor's fields or sections would have no effect, by its path in the spec.

        `modes` has the policy's mode and those of the nodes. An empty reason exempts a field from the
        reason that is given for its section.
        """


def deployed_exporter(spec: PolicySpec, vendor: str, section: VendorDaemon) -> VendorDaemon | None:
    """Return the section of the vendor's exporter if the policy deploys that exporter."""
    is_deployed = section.image and spec.resource_monitoring and vendor in spec.vendors
    return section if is_deployed else None


def exporter_requirements(vendor: str) -> str:
    """Return why the section of an exporter that is not deployed has no effect."""
    return f"the exporter is deployed only with its image set, resourceMonitoring on, and {vendor} in vendors"
