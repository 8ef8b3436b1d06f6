"""What NVIDIA's driver images expect to find mounted, which depends on the node's operating system."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.domain.driver_upgrade import DriverConfigs

DRIVER_ROOT = "/run/nvidia/driver"
OFED_ROOT = "/run/mellanox/drivers"
HOST_SYS = "/host-sys"
"""Where the containers see the host's sysfs."""
PARAMETER_FILES = ("nvidia.conf", "nvidia-uvm.conf", "nvidia-modeset.conf", "nvidia-peermem.conf")
"""The files from which the image reads each module's parameters."""

_PARAMETER_FOLDER = "/drivers"
_FOLDER = "DirectoryOrCreate"
_FILE = "FileOrCreate"


@dataclass(frozen=True)
class _HostMount:
    path: str
    type: str = ""
    mount_path: str | None = None
    """None mounts it at the path that it has on the host."""
    read_only: bool = False
    propagation: str | None = None


@dataclass(frozen=True)
class _Distribution:
    repository_folder: str
    certificate_folder: str


_DEBIAN = _Distribution("/etc/apt/sources.list.d", "/usr/local/share/ca-certificates")
_RED_HAT = _Distribution("/etc/yum.repos.d", "/etc/pki/ca-trust/extracted/pem")
_SUSE = _Distribution("/etc/zypp/repos.d", "/etc/pki/trust/anchors")
_DISTRIBUTIONS = {
    **dict.fromkeys(("debian", "ubuntu"), _DEBIAN),
    **dict.fromkeys(("centos", "ol", "rhcos", "rhel", "rocky"), _RED_HAT),
    **dict.fromkeys(("sl-micro", "sles"), _SUSE),
}

_ON_EVERY_HOST = (
    _HostMount("/run/nvidia", _FOLDER, propagation="Bidirectional"),
    _HostMount("/run/nvidia-fabricmanager", _FOLDER),
    _HostMount("/run/nvidia-topologyd", _FOLDER),
    _HostMount("/var/log"),
    _HostMount("/dev/log"),
    _HostMount("/etc/os-release", mount_path="/host-etc/os-release", read_only=True),
    _HostMount(OFED_ROOT, _FOLDER, propagation="HostToContainer"),
    _HostMount("/sys/devices/system"),
    _HostMount("/sys/module/firmware_class/parameters/path"),
    _HostMount(f"{DRIVER_ROOT}/lib/firmware", _FOLDER, "/lib/firmware"),
    _HostMount("/sys", mount_path=HOST_SYS, read_only=True),
)
# The kubelet creates those that are absent. Otherwise the pod of an unregistered host would never start,
# although its image may have repositories of its own, and nothing would say why.
_RHEL_SUBSCRIPTION = (
    _HostMount("/etc/pki/entitlement", _FOLDER, "/run/secrets/etc-pki-entitlement", read_only=True),
    _HostMount("/etc/yum.repos.d/redhat.repo", _FILE, "/run/secrets/redhat.repo", read_only=True),
    _HostMount("/etc/rhsm", _FOLDER, "/run/secrets/rhsm", read_only=True),
)
_SUSE_SUBSCRIPTION = (
    _HostMount("/etc/zypp/credentials.d", _FOLDER, read_only=True),
    _HostMount("/etc/SUSEConnect", _FILE, read_only=True),
)
_SUSE_MODULES = _HostMount("/lib/modules", "Directory", "/run/host/lib/modules", read_only=True)


def check_os(spec: DriverSpec, os_id: str) -> None:
    """Raise GpuyardError if the GPUDriver has files for a package manager whose folders are not known."""
    if (spec.repo_config or spec.cert_config) and not spec.use_precompiled and os_id not in _DISTRIBUTIONS:
        raise GpuyardError(
            f"repoConfig and certConfig are not supported on the OS {os_id or 'unknown'!r:.40}, "
            f"but only on {', '.join(sorted(_DISTRIBUTIONS))}"
        )


def volumes_and_mounts(
    spec: DriverSpec, configs: DriverConfigs, os_id: str, host_root: str
) -> tuple[list[Json], list[Json]]:
    """`os_id` is the ID in the node's os-release, and has passed `check_os`."""
    volumes: list[Json] = []
    mounts: list[Json] = []
    for number, mount in enumerate(_host_mounts(spec, os_id)):
        name = f"host-{number}"
        volumes.append(host_volume(name, host_root, mount.path, mount.type))
        mounts.append(
            {"name": name, "mountPath": mount.mount_path or mount.path, "readOnly": mount.read_only}
        )
        if mount.propagation:
            mounts[-1]["mountPropagation"] = mount.propagation
    if spec.repo_config and configs.repositories:
        volumes.append({"name": "repositories", "configMap": {"name": spec.repo_config.name}})
        mounts += _file_mounts("repositories", _DISTRIBUTIONS[os_id].repository_folder, configs.repositories)
    if spec.cert_config and configs.certificates:
        volumes.append({"name": "certificates", "configMap": {"name": spec.cert_config.name}})
        mounts += _file_mounts("certificates", _DISTRIBUTIONS[os_id].certificate_folder, configs.certificates)
    if configs.module_parameters:
        items = [
            {"path": file, "fieldRef": {"fieldPath": f"metadata.annotations['{_annotation(file)}']"}}
            for file in sorted(configs.module_parameters)
        ]
        volumes.append({"name": "module-parameters", "downwardAPI": {"items": items}})
        mounts += _file_mounts("module-parameters", _PARAMETER_FOLDER, configs.module_parameters)
    return volumes, mounts


def parameter_annotations(configs: DriverConfigs) -> dict[str, str]:
    """Return the annotations in which the pod carries its own copy of the module parameters.

    With a mount of the ConfigMap, any node that reboots would load an edit which no canary has passed.
    """
    return {_annotation(file): text for file, text in configs.module_parameters.items()}


def annotated_parameters(annotations: Mapping[str, str]) -> dict[str, str]:
    """Return the module parameters that `parameter_annotations` has stored."""
    return {
        file: annotations[_annotation(file)]
        for file in sorted(PARAMETER_FILES)
        if _annotation(file) in annotations
    }


def host_volume(name: str, root: str, path: str, type_: str = _FOLDER) -> Json:
    return {"name": name, "hostPath": {"path": str(PurePosixPath(root, path.lstrip("/"))), "type": type_}}


def _host_mounts(spec: DriverSpec, os_id: str) -> list[_HostMount]:
    ofed_sources = f"{OFED_ROOT}/usr/src"
    source = "/usr/src" if spec.rdma.uses_host_ofed else ofed_sources
    mounts = [*_ON_EVERY_HOST, _HostMount(source, _FOLDER, ofed_sources, propagation="HostToContainer")]
    if _DISTRIBUTIONS.get(os_id) is _SUSE:
        mounts += [_SUSE_MODULES] if spec.use_precompiled else _SUSE_SUBSCRIPTION
    # With a mirror, dnf must not also try Red Hat's own servers, which such a cluster may not reach.
    elif os_id == "rhel" and not (spec.use_precompiled or spec.repo_config):
        mounts += _RHEL_SUBSCRIPTION
    return mounts


def _file_mounts(volume: str, folder: str, files: Mapping[str, str]) -> list[Json]:
    """Each file is mounted by itself, because the image has files of its own in those folders."""
    return [
        {"name": volume, "mountPath": f"{folder}/{file}", "subPath": file, "readOnly": True}
        for file in sorted(files)
    ]


def _annotation(file: str) -> str:
    return f"{DOMAIN}/module-parameters.{file.removesuffix('.conf')}"
