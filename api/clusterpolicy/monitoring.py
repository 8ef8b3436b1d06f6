"""A ClusterPolicy's sections for metrics, and for the vendors' own monitoring daemons."""

from typing import Literal

from pydantic import Field

from gpuyard.api.clusterpolicy.otlp import Otlp
from gpuyard.api.clusterpolicy.scheduling import Affinity
from gpuyard.api.fields import Image, Labels, Model, NameOrEmpty

Restart = Literal["OnRecoveredDevice", "Always", "Disabled"]


class Prometheus(Model):
    labels: Labels = Field({})
    """For the objects, such as the `release` that kube-prometheus-stack selects."""
    interval: str = Field("30s", max_length=16, pattern="^[1-9][0-9]*[smh]$")
    """Between scrapes."""
    alerts: bool = True
    """Make a PrometheusRule too."""
    runbook_url: str = Field(
        "docs/tasks/respond-to-alerts.md", max_length=512, pattern="^[^{}# ]+$", alias="runbookURL"
    )
    """Where your copy of the runbook is. Each alert links to a section of it."""


class Metrics(Model):
    dcgm_names: bool | None = None
    """Serve `DCGM_FI_*` from the agent. Unset is on, unless the policy deploys DCGM Exporter or the node's
    mode is `none`."""
    xpu_names: bool | None = None
    """The same for `hw_*` and XPU Manager."""


class VendorDaemon(Model):
    image: Image | None = None
    """It is deployed if this is set and `resourceMonitoring` is on."""
    restart_on_device_recovery: Restart = "OnRecoveredDevice"
    """In `dra` mode, restart its pod for a usable GPU that it was started without. `Always` also does for
    one that it has, and that went and came back."""
    affinity: Affinity | None = None
    """A core/v1 Affinity for its pods, which run only where the agent does."""


class DcgmExporter(VendorDaemon):
    config_map_override: NameOrEmpty | None = None
    """A ConfigMap whose `metrics.csv` lists the fields to collect."""


class XpuManager(VendorDaemon):
    log_level: int = Field(2, ge=0, le=3)
    """From errors only to debug."""
    monitoring_resource: Literal["monitoring", "i915_monitoring", "xe_monitoring"] = "monitoring"
    """What its pod requests in `dp` mode."""
    config_map_override: NameOrEmpty | None = None
    """A ConfigMap with its `config.yaml`."""
    otlp: Otlp | None = None
    """As `spec.otlp`, but only with `resourceMonitoring`. It needs no `image`."""
