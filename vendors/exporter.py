"""A vendor's own metrics exporter, such as DCGM Exporter, which the controller deploys if the policy asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.api.clusterpolicy.monitoring import VendorDaemon
from gpuyard.api.json_types import Json


@dataclass(frozen=True)
class VendorExporter:
    """The vendor-specific parts of the exporter's DaemonSet."""

    name: str
    settings: VendorDaemon
    container: Json
    """The container, without its image, its GPUs and its configuration, which the controller adds."""
    port: int
    resource: str
    """The extended resource that gives the exporter every GPU in device plugin mode."""
    config_folder: str
    config_key: str
    config: str | None
    """The text of the configuration file, or None if the one in the image will do."""
    config_annotation: str
    devices_annotation: str
    volumes: Sequence[Json] = ()
    node_selector: Mapping[str, str] = field(default_factory=dict)
    pushes_otlp: bool = False
    """Whether the exporter uses the policy's OTLP settings."""
    loopback_port: int | None = None
    """If the metrics name pods, the exporter listens only here, and our proxy serves them on `port`."""


def exporter_security_context(*, read_only: bool) -> Json:
    """Return an exporter's securityContext. GPU performance counters need SYS_ADMIN."""
    return {
        "runAsUser": 0,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": read_only,
        "capabilities": {"drop": ["ALL"], "add": ["SYS_ADMIN"]},
        # Where SELinux is enforced, as on OpenShift, the default type may neither write to the files of
        # Intel's PMU nor connect to the kubelet's pod-resources socket. Other hosts ignore this.
        "seLinuxOptions": {"type": "spc_t"},
    }
