"""The containers of NVIDIA's driver and toolkit images, and the names that its operator uses for upgrades."""

import re
from pathlib import PurePosixPath
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.api.lifecycle.driver import DriverSpec
from gpuyard.api.lifecycle.names import Step

Json = dict[str, Any]

MODULE = "nvidia"
DRIVER_ROOT = "/run/nvidia/driver"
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
    Step.WAITING_FOR_JOBS: "wait-for-jobs-required",
    Step.EVICTING: "pod-deletion-required",
    Step.DRAINING: "drain-required",
    **dict.fromkeys((Step.RELEASING, Step.ACTING), "pod-restart-required"),
    **dict.fromkeys((Step.RETURNING, Step.VALIDATING), "validation-required"),
}

_READY, _DAEMONS = (f"/run/nvidia/validations/.driver-{name}" for name in ("ctr-ready", "daemons-status"))
_PROBE = f"""\
[ -e /host-modules/nvidia/refcnt ] || exit 1
[ ! -e {_DAEMONS} ] || grep -q Ready {_DAEMONS} || exit 1
nvidia-smi || exit 1
mkdir -p /run/nvidia/validations
printf '%s: %s\\n' GDRCOPY_ENABLED false GDS_ENABLED false \\
    GPU_DIRECT_RDMA_ENABLED "$GPU_DIRECT_RDMA_ENABLED" >{_READY}.new && mv {_READY}.new {_READY}
"""
_FOLDER, _FOLLOWING = "DirectoryOrCreate", {"mountPropagation": "HostToContainer"}
# On the host, its type there, and how it is mounted.
_MOUNTS: tuple[tuple[str, str, Json], ...] = (
    ("/run/nvidia", _FOLDER, {"mountPropagation": "Bidirectional"}),
    ("/run/nvidia-fabricmanager", _FOLDER, {}),
    ("/run/nvidia-topologyd", _FOLDER, {}),
    ("/var/log", "", {}),
    ("/dev/log", "", {}),
    ("/etc/os-release", "", {"mountPath": "/host-etc/os-release", "readOnly": True}),
    ("/run/mellanox/drivers", _FOLDER, _FOLLOWING),
    ("/run/mellanox/drivers/usr/src", _FOLDER, _FOLLOWING),
    ("/sys/devices/system", "", {}),
    ("/sys/module/firmware_class/parameters/path", "", {}),
    (f"{DRIVER_ROOT}/lib/firmware", _FOLDER, {"mountPath": "/lib/firmware"}),
    ("/sys/module", "", {"mountPath": "/host-modules", "readOnly": True}),
)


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


def driver_pod(spec: DriverSpec, image: str, host_root: str) -> Json:
    """The image unloads any older module by itself, so NVIDIA's driver manager is not needed."""
    fields = {"NODE_NAME": "spec.nodeName", "NODE_IP": "status.hostIP"}
    values = {
        "KERNEL_MODULE_TYPE": spec.kernel_module_type,
        "GPU_DIRECT_RDMA_ENABLED": str(spec.rdma.enabled).lower(),
    }
    values |= {own.name: own.value.replace("$", "$$") for own in spec.env}
    common: Json = {
        "image": image,
        "imagePullPolicy": spec.image_pull_policy,
        "command": ["nvidia-driver"],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "env": [
            *(
                {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
                for name, path in fields.items()
            ),
            *({"name": name, "value": value} for name, value in values.items()),
        ],
        "securityContext": {"privileged": True, "seLinuxOptions": {"level": "s0"}},
        "volumeMounts": [
            {"name": f"host-{n}", "mountPath": path} | how for n, (path, _, how) in enumerate(_MOUNTS)
        ],
    }
    probe = {
        "exec": {"command": ["sh", "-c", _PROBE]},
        "periodSeconds": 2,
        "timeoutSeconds": 60,
        "failureThreshold": 1800,
    }
    main: Json = {
        "name": DRIVER_CONTAINER,
        "args": ["init"],
        "startupProbe": probe,
        "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", f"rm -f {_READY} {_DAEMONS}"]}}},
    }
    peermem: Json = {"name": "nvidia-peermem-ctr", "args": ["reload_nvidia_peermem"]}
    return {
        "hostPID": True,
        "containers": [common | own for own in (main, *[peermem] * spec.rdma.enabled)],
        "volumes": [
            _host_path(f"host-{n}", host_root, path, type_) for n, (path, type_, _) in enumerate(_MOUNTS)
        ],
    }


def toolkit(image: str, folder: str, driver_root: str, host_root: str) -> tuple[Json, list[Json]]:
    """An init container that installs it and touches no runtime, and its volumes. It mounts `host` too."""
    values = {
        "NO_DAEMON": "true",
        "NO_RUNTIME_CONFIG": "true",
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
    return container, [_host_path("toolkit", host_root, folder, _FOLDER)]


def toolkit_flags(folder: str, *, default: bool, hook: bool) -> list[str]:
    """For `gpuyard runtime`."""
    program = f"{folder}/toolkit/nvidia-container-runtime"
    flags = [f"--handler={name}={program}{suffix}" for name, suffix in HANDLERS.items()]
    return [*flags, *["--default-handler=nvidia"] * default, *[f"--hook={program}-hook"] * hook]


def _host_path(name: str, root: str, path: str, type_: str) -> Json:
    return {"name": name, "hostPath": {"path": str(PurePosixPath(root, path.lstrip("/"))), "type": type_}}
