"""The pod that runs one of NVIDIA's driver images.

Its init containers do what NVIDIA's driver manager does before an install, with the image's own shell.
Unlike that program they leave GPUs on vfio-pci alone, because a virtual machine may be using them.
"""

from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.json_types import Json
from gpuyard.domain.driver_upgrade import DriverConfigs
from gpuyard.vendors.nvidia.maintenance.driver_mounts import (
    HOST_SYS,
    OFED_ROOT,
    volumes_and_mounts,
)

DRIVER_CONTAINER = "nvidia-driver-ctr"
OFED_CONTAINER = "wait-for-ofed"

_VALIDATIONS = "/run/nvidia/validations"
_READY = f"{_VALIDATIONS}/.driver-ctr-ready"
_DAEMONS = f"{_VALIDATIONS}/.driver-daemons-status"
_OFED_READY = f"{OFED_ROOT}/.driver-ready"
_MELLANOX = "0x15b3"

_FORGET_STATUS = f"rm -f {_READY} {_DAEMONS}"
# A pod that crashed has left its status behind, and an older image would never overwrite it.
# nova is nouveau's successor in the kernel, and takes the GPUs in the same way.
_PREPARE = f"""\
{_FORGET_STATUS}
for module in nouveau nova nova_drm nova_core; do
    [ ! -e {HOST_SYS}/module/$module/refcnt ] || rmmod $module || {{
        echo "$module cannot be unloaded. Stop what uses it, or blacklist it and reboot the node."
        exit 1
    }}
done
"""
_DRIVER_PROBE = f"""\
[ -e {HOST_SYS}/module/nvidia/refcnt ] || exit 1
[ ! -e {_DAEMONS} ] || grep -qx Ready {_DAEMONS} || exit 1
nvidia-smi || exit 1
mkdir -p {_VALIDATIONS}
printf '%s: %s\\n' GDRCOPY_ENABLED false GDS_ENABLED false \\
    GPU_DIRECT_RDMA_ENABLED "$GPU_DIRECT_RDMA_ENABLED" >{_READY}.new && mv {_READY}.new {_READY}
"""
# A build may take up to an hour.
_STARTUP_TIMING = {"periodSeconds": 2, "timeoutSeconds": 60, "failureThreshold": 1800}


def driver_pod(spec: DriverSpec, configs: DriverConfigs, image: str, os_id: str, host_root: str) -> Json:
    volumes, mounts = volumes_and_mounts(spec, configs, os_id, host_root)
    common: Json = {
        "image": image,
        "imagePullPolicy": spec.image_pull_policy,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "env": _environment(spec),
        "securityContext": {"privileged": True, "seLinuxOptions": {"level": "s0"}},
        "volumeMounts": mounts,
    }
    init_containers = [{"name": "unload-nouveau", "command": ["bash", "-c", _PREPARE]}]
    containers: list[Json] = [
        {
            "name": DRIVER_CONTAINER,
            "command": ["nvidia-driver"],
            "args": ["init"],
            "startupProbe": {"exec": _shell(_DRIVER_PROBE), **_STARTUP_TIMING},
            "lifecycle": {"preStop": {"exec": _shell(_FORGET_STATUS)}},
        }
    ]
    if spec.rdma.enabled:
        init_containers.append({"name": OFED_CONTAINER, **_shell(_wait_for_ofed(spec))})
        containers.append(_peermem_container())
    return {
        "hostPID": True,
        "initContainers": [common | container for container in init_containers],
        "containers": [common | container for container in containers],
        "volumes": volumes,
    }


def awaited_ofed(spec: DriverSpec) -> str:
    """Say, for a status, what the init container `wait-for-ofed` waits for."""
    if spec.rdma.uses_host_ofed:
        return "the host's OFED to load mlx5_core"
    return f"the Network Operator's OFED to write {_OFED_READY}; set rdma.useHostMofed if OFED is on the host"


def _wait_for_ofed(spec: DriverSpec) -> str:
    """nvidia-peermem is built against OFED's headers, so they must be there first."""
    awaited = f"{HOST_SYS}/module/mlx5_core" if spec.rdma.uses_host_ofed else _OFED_READY
    return f"""\
grep -qsx {_MELLANOX} {HOST_SYS}/bus/pci/devices/*/vendor || exit 0
trap 'exit 1' TERM
until [ -e {awaited} ]; do sleep 1; done
"""


def _peermem_container() -> Json:
    """An update of OFED unloads nvidia-peermem. The probe then restarts this container, which reloads it."""
    check = {"exec": {"command": ["nvidia-driver", "probe_nvidia_peermem"]}}
    return {
        "name": "nvidia-peermem-ctr",
        "command": ["nvidia-driver"],
        "args": ["reload_nvidia_peermem"],
        "startupProbe": check | _STARTUP_TIMING,
        "livenessProbe": check | {"periodSeconds": 30, "timeoutSeconds": 10, "failureThreshold": 1},
    }


def _environment(spec: DriverSpec) -> list[Json]:
    fields = {"NODE_NAME": "spec.nodeName", "NODE_IP": "status.hostIP"}
    values = {
        "KERNEL_MODULE_TYPE": spec.kernel_module_type,
        "GPU_DIRECT_RDMA_ENABLED": str(spec.rdma.enabled).lower(),
        "USE_HOST_MOFED": str(spec.rdma.uses_host_ofed).lower(),
    }
    values |= {variable.name: variable.value.replace("$", "$$") for variable in spec.env}
    return [
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()),
        *({"name": name, "value": value} for name, value in values.items()),
    ]


def _shell(script: str) -> Json:
    return {"command": ["sh", "-c", script]}
