"""A ClusterPolicy's sections for Prometheus, for the agent's metrics, and for the vendors' exporters."""

from typing import Literal

from pydantic import Field

from gpuyard.api.clusterpolicy.otlp import Otlp
from gpuyard.api.clusterpolicy.scheduling import Affinity
from gpuyard.api.fields import Image, Labels, Model, NameOrEmpty

Restart = Literal["OnRecoveredDevice", "Always", "Disabled"]


class Prometheus(Model):
    labels: Labels = Field({})
    """Extra labels for the Services, the ServiceMonitors and the PrometheusRule, such as the `release` label
    by which kube-prometheus-stack selects them.
    """
    interval: str = Field("30s", max_length=16, pattern="^[1-9][0-9]*[smh]$")
    """The time between two scrapes, such as `30s`."""
    alerts: bool = True
    """Also create a PrometheusRule with gpuyard's alerts."""
    runbook_url: str = Field("docs/runbook.md", max_length=512, pattern="^[^{}# ]+$", alias="runbookURL")
    """The URL of your copy of the runbook. Each alert links to its own section of that page."""


class Metrics(Model):
    dcgm_names: bool | None = None
    """Also serve NVIDIA GPUs' metrics from the agent under DCGM Exporter's names, `DCGM_FI_*`. If this is
    unset they are served, unless the policy deploys DCGM Exporter or the node's mode is `none`.
    """
    xpu_names: bool | None = None
    """Also serve Intel GPUs' metrics from the agent under XPU Manager's names, `hw_*`. If this is unset they
    are served, unless the policy deploys XPU Manager or the node's mode is `none`.
    """


class VendorDaemon(Model):
    image: Image | None = None
    """The exporter's image. The exporter is deployed if this is set and `resourceMonitoring` is on."""
    restart_on_device_recovery: Restart = "OnRecoveredDevice"
    """When to restart the exporter's pod in `dra` mode. `OnRecoveredDevice` restarts it when a GPU that it
    was started without becomes usable. `Always` also restarts it when a GPU that it already has goes away and
    comes back.
    """
    affinity: Affinity | None = None
    """A core/v1 Affinity for the exporter's pods. They run only on nodes that have an agent."""
    config_map_override: NameOrEmpty | None = None
    """A ConfigMap that replaces the exporter's configuration."""


class DcgmExporter(VendorDaemon):
    config_map_override: NameOrEmpty | None = None
    """A ConfigMap whose key `metrics.csv` lists the fields that DCGM Exporter collects."""


class XpuManager(VendorDaemon):
    log_level: int = Field(2, ge=0, le=3)
    """XPU Manager's log level: 0 is errors, 1 warnings, 2 info and 3 debug."""
    monitoring_resource: Literal["monitoring", "i915_monitoring", "xe_monitoring"] = "monitoring"
    """The extended resource through which XPU Manager's pod gets the GPUs in `dp` mode."""
    config_map_override: NameOrEmpty | None = None
    """A ConfigMap whose key `config.yaml` replaces XPU Manager's generated configuration."""
    otlp: Otlp | None = None
    """Where telemetry is pushed, for policies that were written for Intel's operator. It has the fields and
    the effect of `spec.otlp`, but only while `resourceMonitoring` is on. It needs no `image`.
    """
