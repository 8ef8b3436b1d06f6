"""The pods that flash and reset Intel GPUs with xpu-smi."""

import shlex
from collections.abc import Collection, Sequence

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpufirmwareupdate.crd import FirmwareSpec
from gpuyard.api.gpurecoveryplan.crd import REFLASH, RecoverySpec
from gpuyard.api.health import FaultKind
from gpuyard.api.json_types import Json
from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.intel.profile.models import VENDOR
from gpuyard.vendors.maintenance import JobPodParts, NeededRecovery

_CONTENT = "/fwupdate"
"""Where a content image has its files."""
_STAGING = "/update"
"""Where an init container copies them, for the container that has xpu-smi."""
_STAGING_MOUNT = {"name": "update", "mountPath": _STAGING}
_STAGING_VOLUME = {"name": "update", "emptyDir": {"medium": "Memory", "sizeLimit": "64Mi"}}
_LOGS_AS_MESSAGE = {"terminationMessagePolicy": "FallbackToLogsOnError"}
_FIND_XPU_SMI = ["sh", "-c", "command -v xpu-smi || { echo this image has no xpu-smi; exit 1; }"]

# xpu-smi 2.0.0 reads the PCI address of an AMC reset as a number, and so resets card 0. The release that
# mends this is not known, so the script asks to reset the host bridge, and declines: only such an xpu-smi
# offers to do it. It is still right where the GPU is the only one with an AMC. $1 is the GPU's address.
_AMC_CHECK = """\
command -v xpu-smi >/dev/null || { echo this image has no xpu-smi; exit 1; }
if echo no | xpu-smi amc --gpureset -d 0000:00:00.0 2>&1 | grep -q 'will reset'; then
    xpu-smi amc --sensor -d 1 -s 1 2>&1 | grep -q 'range is 0 to 0' &&
        xpu-smi amc --sensor -d "$1" -s 1 >/dev/null 2>&1 || {
        echo "this xpu-smi reads $1 as a card's number, as 2.0.0 does, and could reset another card;" \\
            "use a later xpu-smi, or the type slot or sbr"
        exit 1
    }
fi
"""


class IntelFirmware:
    vendor = VENDOR

    def flash_pod(self, parts: JobPodParts, spec: FirmwareSpec) -> Json:
        updater: Json = {"image": spec.updater_image, "command": _flash_command(spec)}
        if spec.amc_credentials_secret:
            updater["env"] = [
                {
                    "name": name,
                    "valueFrom": {"secretKeyRef": {"name": spec.amc_credentials_secret, "key": key}},
                }
                for name, key in (("AMC_USERNAME", "username"), ("AMC_PASSWORD", "password"))
            ]
            # The log may show the credentials, so it must not become the message that a status quotes.
            updater["terminationMessagePolicy"] = "File"
        return _privileged_pod(parts, updater, self._staging(parts, spec))

    def preflight_pod(self, parts: JobPodParts, spec: FirmwareSpec) -> Json:
        return _preflight_pod({"image": spec.updater_image}, self._staging(parts, spec))

    def _staging(self, parts: JobPodParts, spec: FirmwareSpec) -> list[Json]:
        files = [
            f"{file.filename}={file.checksum}" if file.checksum else file.filename
            for file in spec.content.files
        ]
        return _staging_containers(parts, spec.content.container_image, ["update.sh", *files])


class IntelRecovery:
    vendor = VENDOR
    recovery_types: Collection[str] = ("slot", "amc", "sbr", REFLASH)

    def needed_recovery(self, faults: Collection[str], spec: RecoverySpec) -> NeededRecovery | None:
        if FaultKind.SURVIVABILITY in faults:
            return NeededRecovery("survivability-mode", REFLASH)
        if FaultKind.WEDGED in faults:
            return NeededRecovery("gpu-wedged", spec.default_reset_type)
        return None

    def recovery_pod(self, parts: JobPodParts, spec: RecoverySpec, type_: str, address: str) -> Json:
        command = recovery_command(type_, address, spec.firmware.file if spec.firmware else None)
        return _privileged_pod(
            parts, self._image(spec) | {"command": command}, self._staging(parts, spec, type_)
        )

    def preflight_pod(self, parts: JobPodParts, spec: RecoverySpec, type_: str, address: str) -> Json | None:
        if type_ == "amc":
            # xpu-smi does not start without the GPUs, so this check needs the privileges of the reset itself.
            return _privileged_pod(parts, self._image(spec) | {"command": amc_check_command(address)}, [])
        return _preflight_pod(self._image(spec), self._staging(parts, spec, type_))

    def _image(self, spec: RecoverySpec) -> Json:
        if not spec.xpu_smi:  # The CRD refuses such a plan.
            raise GpuyardError("a GPURecoveryPlan for Intel GPUs needs spec.xpuSmi")
        return {"image": spec.xpu_smi.image, "imagePullPolicy": spec.xpu_smi.pull_policy}

    def _staging(self, parts: JobPodParts, spec: RecoverySpec, type_: str) -> list[Json]:
        if type_ != REFLASH or not spec.firmware or not spec.firmware.source.container_source:
            return []
        return _staging_containers(parts, spec.firmware.source.container_source.name, [spec.firmware.file])


class IntelReset:
    """Uses the secondary bus reset, which needs neither PCIe hot-plug nor a management controller."""

    vendor = VENDOR

    def reset_group(self, policy: PolicySpec, gpu: Gpu, on_node: Sequence[Gpu]) -> list[str]:
        """The reset hits every device on the GPU's bus, and may disturb the other GPU of its board."""
        # An integrated GPU is on the root bus, which has no bridge above it to reset.
        if not policy.health.remediation.xpu_smi_image or gpu.integrated or _bus(gpu).endswith(":00"):
            return []
        return sorted(
            other.address
            for other in on_node
            if _bus(other) == _bus(gpu) or (gpu.serial and other.serial == gpu.serial)
        )

    def group_reset_pod(
        self, parts: JobPodParts, policy: PolicySpec, address: str, group: Sequence[str]
    ) -> Json:
        image = policy.health.remediation.xpu_smi_image
        return _privileged_pod(parts, {"image": image, "command": recovery_command("sbr", address, None)}, [])

    def is_beyond_reset(self, failure: str) -> bool:
        """xpu-smi exits with 0 after a reset that had no effect, so a failed Job shows nothing of the GPU."""
        return False


def _bus(gpu: Gpu) -> str:
    return gpu.address.rpartition(":")[0]


def recovery_command(type_: str, address: str, file: str | None) -> list[str]:
    """The exit status proves little: a reset that the platform cannot do still exits with 0."""
    return {
        "slot": ["xpu-smi", "config", "-d", address, "--coldreset", "--force-reset-gpus"],
        "amc": ["sh", "-c", f'{_AMC_CHECK}xpu-smi amc --gpureset -d "$1" -y', "sh", address],
        "sbr": ["xpu-smi", "config", "-d", address, "--reset"],
        REFLASH: ["xpu-smi", "updatefw", "-y", "-d", address, "-t", "FDO", "-f", f"{_STAGING}/{file}"],
    }[type_]


def amc_check_command(address: str) -> list[str]:
    """The command resets nothing. It fails if an AMC reset could hit another card than this one."""
    return ["sh", "-c", _AMC_CHECK, "sh", address]


def _flash_command(spec: FirmwareSpec) -> list[str]:
    """Run update.sh, which comes with the content image, once for each file."""
    commands = [
        shlex.join(
            ["sh", f"{_STAGING}/update.sh", spec.pci_device_id, file.type, f"{_STAGING}/{file.filename}"]
        )
        for file in spec.content.files
    ]
    return ["sh", "-c", " && ".join([*commands, "echo '##COMPLETED##'"])]


def _staging_containers(parts: JobPodParts, content_image: str, files: Sequence[str]) -> list[Json]:
    """Return the init containers that copy the content and check it. A file may end in `=<checksum>`."""
    copy = {
        "name": "fw-copy",
        "image": content_image,
        "command": ["sh", "-c", f"cp {_CONTENT}/* {_STAGING} && chmod a+r {_STAGING}/*"],
    }
    verify = parts.gpuyard_container("verify", ["verify", *(f"{_STAGING}/{file}" for file in files)])
    return [container | _LOGS_AS_MESSAGE | {"volumeMounts": [_STAGING_MOUNT]} for container in (copy, verify)]


def _privileged_pod(parts: JobPodParts, updater: Json, init_containers: list[Json]) -> Json:
    container = {
        "name": "updater",
        **_LOGS_AS_MESSAGE,
        **updater,
        "securityContext": {"privileged": True, "runAsUser": 0},
        "volumeMounts": [_STAGING_MOUNT, {"name": "sys", "mountPath": "/sys"}],
    }
    return {
        "initContainers": init_containers,
        "containers": [container],
        "volumes": [_STAGING_VOLUME, parts.host_volume("sys", "sys")],
    }


def _preflight_pod(updater: Json, init_containers: list[Json]) -> Json:
    """Return a pod with no privileges, which only shows that the images and the files are there."""
    container = {
        "name": "updater",
        **_LOGS_AS_MESSAGE,
        **updater,
        "command": _FIND_XPU_SMI,
        "volumeMounts": [_STAGING_MOUNT],
    }
    return {"initContainers": init_containers, "containers": [container], "volumes": [_STAGING_VOLUME]}
