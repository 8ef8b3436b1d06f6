"""Installs the NVIDIA Container Toolkit from its image."""

from collections.abc import Collection
from pathlib import PurePosixPath

from gpuyard.api.json_types import Json
from gpuyard.vendors.nvidia.maintenance.driver_mounts import DRIVER_ROOT, host_volume
from gpuyard.vendors.nvidia.profile.readings import VENDOR

_HANDLER_PROGRAMS = {
    "nvidia": "nvidia-container-runtime",
    "nvidia-cdi": "nvidia-container-runtime.cdi",
    "nvidia-legacy": "nvidia-container-runtime.legacy",
}


class NvidiaToolkit:
    vendor = VENDOR
    handlers: Collection[str] = tuple(_HANDLER_PROGRAMS)
    main_handler = "nvidia"
    devices_variable = "NVIDIA_VISIBLE_DEVICES"
    no_devices: Collection[str] = ("", "void", "none")
    driver_version_label = "nvidia.com/cuda.driver-version.full"
    pool_driver_root = DRIVER_ROOT

    def installer(self, image: str, folder: str, driver_root: str, host_root: str) -> tuple[Json, list[Json]]:
        """The installer only copies files. gpuyard edits and restarts the container runtime itself."""
        environment = {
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
            "env": [{"name": name, "value": value} for name, value in environment.items()],
            "securityContext": {"privileged": True},
            "volumeMounts": [
                {"name": "host", "mountPath": "/host", "readOnly": True},
                {"name": "toolkit", "mountPath": folder},
            ],
        }
        return container, [host_volume("toolkit", host_root, folder)]

    def runtime_flags(self, folder: str, *, as_default: bool, with_hook: bool) -> list[str]:
        flags = [
            f"--handler={name}={folder}/toolkit/{program}" for name, program in _HANDLER_PROGRAMS.items()
        ]
        if as_default:
            flags.append(f"--default-handler={self.main_handler}")
        if with_hook:
            flags.append(f"--hook={folder}/toolkit/nvidia-container-runtime-hook")
        return flags
