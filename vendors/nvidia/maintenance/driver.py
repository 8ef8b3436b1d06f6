"""The names of NVIDIA's driver images, its toolkit's container, and its operator's names for upgrades."""

import re
from pathlib import PurePosixPath

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.vendors.nvidia.maintenance.driver_mounts import host_volume

MODULE = "nvidia"
DRIVER_CONTAINER = "nvidia-driver-ctr"
COMPONENT_LABEL = {"app.kubernetes.io/component": "nvidia-driver"}
DEPLOY_LABEL = "nvidia.com/gpu.deploy.driver"
VERSION_LABEL = "nvidia.com/cuda.driver-version.full"
HANDLERS = {"nvidia": "", "nvidia-cdi": ".cdi", "nvidia-legacy": ".legacy"}
"""With what follows `nvidia-container-runtime` in each one's program."""

_UPGRADE = "nvidia.com/gpu-driver-upgrade"
STATE_LABEL, SKIP_LABEL = f"{_UPGRADE}-state", f"{_UPGRADE}.skip"
SPARE_LABEL, REQUESTED_ANNOTATION = f"{_UPGRADE}-drain.skip", f"{_UPGRADE}-requested"
STATES = {
    MaintenanceStep.WAITING_FOR_JOBS: "wait-for-jobs-required",
    MaintenanceStep.EVICTING: "pod-deletion-required",
    MaintenanceStep.DRAINING: "drain-required",
    **dict.fromkeys((MaintenanceStep.RELEASING, MaintenanceStep.ACTING), "pod-restart-required"),
    **dict.fromkeys((MaintenanceStep.RETURNING, MaintenanceStep.VALIDATING), "validation-required"),
}


def driver_image(spec: DriverSpec, os: str | None, kernel: str | None) -> str:
    """`os` is as `ubuntu 24.04`. Both are a node's own word."""
    name = f"{spec.repository.rstrip('/')}/{spec.image}"
    if spec.version.startswith("sha256:"):
        return f"{name}@{spec.version}"
    system, _, release = (os or "").partition(" ")
    release = release.partition(".")[0] if system in ("rhel", "rocky", "ol") else release
    tag = "-".join((spec.version, *[kernel or "?"] * spec.use_precompiled, system + release or "?"))
    if not re.fullmatch("[A-Za-z0-9_.-]{1,128}", tag):
        raise GpuyardError(f"its OS and kernel give the tag {tag!r:.100}, which no image can have")
    return f"{name}:{tag}"


def toolkit(image: str, folder: str, driver_root: str, host_root: str) -> tuple[Json, list[Json]]:
    """An init container that installs it and touches no runtime, and its volumes. It mounts `host` too."""
    values = {
        "NO_DAEMON": "true",
        "NO_RUNTIME_CONFIG": "true",
        # Before 1.19 the installer ignores the variable above. It then edits only its own container's
        # /etc/containerd, but would fail when it signals containerd.
        "RUNTIME_RESTART_MODE": "none",
        "RUNTIME": "containerd",
        "ROOT": folder,
        "NVIDIA_DRIVER_ROOT": driver_root,
        "DRIVER_ROOT_CTR_PATH": str(PurePosixPath("/host", driver_root.lstrip("/"))),
        "NVIDIA_VISIBLE_DEVICES": "void",
    }
    container = {
        "name": "toolkit",
        "image": image,
        "env": [{"name": name, "value": value} for name, value in values.items()],
        "securityContext": {"privileged": True},
        "volumeMounts": [
            {"name": "host", "mountPath": "/host", "readOnly": True},
            {"name": "toolkit", "mountPath": folder},
        ],
    }
    return container, [host_volume("toolkit", host_root, folder)]


def toolkit_flags(folder: str, *, default: bool, hook: bool) -> list[str]:
    """For `gpuyard runtime`."""
    program = f"{folder}/toolkit/nvidia-container-runtime"
    flags = [f"--handler={name}={program}{suffix}" for name, suffix in HANDLERS.items()]
    return [*flags, *["--default-handler=nvidia"] * default, *[f"--hook={program}-hook"] * hook]
