"""A vendor's own monitoring daemon, as a policy asks for it. Only the controller loads these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.api.clusterpolicy.monitoring import DcgmExporter, XpuManager
from gpuyard.api.json_types import Json


@dataclass(frozen=True)
class VendorExporter:
    name: str
    settings: DcgmExporter | XpuManager
    container: Json
    """Without its image, its GPUs and its configuration."""
    port: int
    resource: str
    """What gives it every GPU in device plugin mode."""
    config_folder: str
    config_key: str
    config: str | None
    """None if the image has one that will do."""
    config_annotation: str
    devices_annotation: str
    volumes: Sequence[Json] = ()
    node_selector: Mapping[str, str] = field(default_factory=dict)
    pushes_otlp: bool = False
    """Whether it uses the OTLP settings."""
    loopback_port: int | None = None
    """A daemon whose metrics name pods listens only here, and our proxy serves them on `port`."""


def exporter_security_context(*, read_only: bool) -> Json:
    """Both vendors' performance counters need SYS_ADMIN."""
    return {
        "runAsUser": 0,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": read_only,
        "capabilities": {"drop": ["ALL"], "add": ["SYS_ADMIN"]},
        # Where SELinux is enforced, as on OpenShift, the default type may neither write to the files of
        # Intel's PMU nor connect to the kubelet's pod-resources socket. Other hosts ignore this.
        "seLinuxOptions": {"type": "spc_t"},
    }
