# Made by `make generate`; do not edit.
"""The ClusterPolicy fields that are marked `ForAgent`, with their defaults, as a plain dataclass."""

from dataclasses import dataclass

from gpuyard.api.health import FaultKind, XidClass
from gpuyard.api.modes import MigStrategy, Mode


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
    mode: Mode = Mode.DRA
    """`spec.resourceRegistration`"""
    resource_monitoring: bool = False
    """`spec.resourceMonitoring`"""
    rescan_interval_seconds: float = 5
    """`spec.inventory.rescanIntervalSeconds`"""
    pod_annotation: bool = True
    """`spec.inventory.podAnnotation.enabled`"""
    max_annotation_failures: int = 10
    """`spec.inventory.podAnnotation.maxConsecutiveFailures`"""
    allow_mps: bool = False
    """`spec.nvidia.allowMPS`"""
    mig_on_demand: bool = False
    """`spec.nvidia.migOnDemand`"""
    mig_strategy: MigStrategy = MigStrategy.SINGLE
    """`spec.nvidia.migStrategy`"""
    default_device_plugin_config: str | None = None
    """`spec.nvidia.defaultDevicePluginConfig`"""
    manage_binding: bool = False
    """`spec.dra.manageBinding`"""
    core_temperature_threshold: int = 100
    """`spec.health.coreTemperatureThreshold`"""
    memory_temperature_threshold: int = 100
    """`spec.health.memoryTemperatureThreshold`"""
    check_interval_seconds: float = 5
    """`spec.health.checkIntervalSeconds`"""
    hardware_xids: tuple[int, ...] = ()
    """`spec.health.xids.hardware`"""
    application_xids: tuple[int, ...] = ()
    """`spec.health.xids.application`"""
    ignored_xids: tuple[int, ...] = ()
    """`spec.health.xids.ignored`"""
    unknown_xids: XidClass | None = None
    """`spec.health.xids.unknown`"""
    promote_warnings: tuple[FaultKind, ...] = ()
    """`spec.health.promoteWarnings`"""
    wait_for_fabric: bool = True
    """`spec.health.waitForFabric`"""
    device_taints: bool = True
    """`spec.health.deviceTaints`"""
