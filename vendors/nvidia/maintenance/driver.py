"""Runs NVIDIA's driver images, under the labels and metric names that NVIDIA's GPU Operator uses."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.gpudriver.names import DriverStep
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.domain.driver_upgrade import DriverConfigs, NodePlan
from gpuyard.vendors.nvidia.maintenance import driver_mounts, driver_pod
from gpuyard.vendors.nvidia.profile.readings import VENDOR

_UPGRADE = "nvidia.com/gpu-driver-upgrade"
_UPGRADE_STATES: dict[str, str] = {
    DriverStep.WAITING: "upgrade-required",
    MaintenanceStep.WAITING_FOR_JOBS: "wait-for-jobs-required",
    MaintenanceStep.EVICTING: "pod-deletion-required",
    MaintenanceStep.DRAINING: "drain-required",
    MaintenanceStep.RELEASING: "pod-restart-required",
    MaintenanceStep.ACTING: "pod-restart-required",
    MaintenanceStep.RETURNING: "validation-required",
    MaintenanceStep.VALIDATING: "validation-required",
    DriverStep.DONE: "upgrade-done",
    DriverStep.FAILED: "upgrade-failed",
}
_TAGGED_BY_MAJOR_RELEASE = ("rhel", "rocky", "ol")


class NvidiaDriver:
    vendor = VENDOR
    kernel_module = "nvidia"
    container_name = driver_pod.DRIVER_CONTAINER
    component_labels: Mapping[str, str] = MappingProxyType({"app.kubernetes.io/component": "nvidia-driver"})
    deploy_label = "nvidia.com/gpu.deploy.driver"
    skip_upgrade_label = f"{_UPGRADE}.skip"
    skip_drain_label = f"{_UPGRADE}-drain.skip"
    restart_annotation = f"{_UPGRADE}-requested"
    upgrade_state_label = f"{_UPGRADE}-state"
    upgrade_states: Mapping[str, str] = _UPGRADE_STATES
    upgrade_metric_prefix = "gpu_operator_nodes_upgrades"
    parameter_files: Sequence[str] = driver_mounts.PARAMETER_FILES

    def image(self, spec: DriverSpec, os: str | None, kernel: str | None) -> str:
        name = f"{spec.repository.rstrip('/')}/{spec.image}"
        is_digest = spec.version.startswith("sha256:")
        image = f"{name}@{spec.version}" if is_digest else f"{name}:{_tag(spec, os, kernel)}"
        driver_mounts.check_os(spec, _os_id(os))
        return image

    def pod_labels(self, spec: DriverSpec) -> dict[str, str]:
        return {**self.component_labels, "nvidia.com/precompiled": str(spec.use_precompiled).lower()}

    def pod_spec(self, plan: NodePlan, host_root: str) -> Json:
        pool = plan.pool
        return driver_pod.driver_pod(pool.spec, pool.configs, plan.image, _os_id(plan.node.os), host_root)

    def parameter_annotations(self, configs: DriverConfigs) -> dict[str, str]:
        return driver_mounts.parameter_annotations(configs)

    def annotated_parameters(self, annotations: Mapping[str, str]) -> dict[str, str]:
        return driver_mounts.annotated_parameters(annotations)

    def awaited_by(self, init_container: str, spec: DriverSpec) -> str | None:
        return driver_pod.awaited_ofed(spec) if init_container == driver_pod.OFED_CONTAINER else None


def _os_id(os: str | None) -> str:
    return (os or "").partition(" ")[0]


def _tag(spec: DriverSpec, os: str | None, kernel: str | None) -> str:
    """The node itself reports its OS and kernel, so the tag that they give has to be checked."""
    os_id, _, release = (os or "").partition(" ")
    if os_id in _TAGGED_BY_MAJOR_RELEASE:
        release = release.partition(".")[0]
    parts = [spec.version]
    if spec.use_precompiled:
        parts.append(kernel or "?")
    parts.append(os_id + release or "?")
    tag = "-".join(parts)
    if not re.fullmatch("[A-Za-z0-9_.-]{1,128}", tag):
        raise GpuyardError(f"the node's OS and kernel give the tag {tag!r:.100}, which no image can have")
    return tag
