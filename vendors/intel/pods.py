"""The commands that flash and reset Intel's cards, and the Module that loads an out-of-tree driver."""

import shlex
from typing import Any

from gpuyard.api.lifecycle.firmware import FirmwareSpec
from gpuyard.api.policy.kernel_module import KernelModule

Json = dict[str, Any]

CONTENT, STAGING = "/fwupdate", "/update"


def flash_command(spec: FirmwareSpec) -> list[str]:
    """The script comes with the content."""
    runs = (
        ["sh", f"{STAGING}/update.sh", spec.pci_device_id, f.type, f"{STAGING}/{f.filename}"]
        for f in spec.content.files
    )
    return ["sh", "-c", " && ".join([*map(shlex.join, runs), "echo '##COMPLETED##'"])]


def recovery_command(type_: str, slot: str, file: str | None) -> list[str]:
    """A reset that the platform cannot do still exits with 0."""
    return {
        "slot": ["xpu-smi", "config", "-d", slot, "--coldreset", "--force-reset-gpus"],
        "amc": ["xpu-smi", "amc", "--gpureset", "-d", slot, "-y"],
        "sbr": ["xpu-smi", "config", "-d", slot, "--reset"],
        "reflash": ["xpu-smi", "updatefw", "-y", "-d", slot, "-t", "FDO", "-f", f"{STAGING}/{file}"],
    }[type_]


def module_container(module: KernelModule) -> Json:
    """The `container` of its `moduleLoader`."""
    mappings = [
        mapping.stored()
        | {
            "inTreeModulesToRemove": list(
                dict.fromkeys([module.module_name, *mapping.in_tree_modules_to_remove])
            )
        }
        for mapping in module.kernel_mappings
    ]
    modprobe = {
        "moduleName": module.module_name,
        "modulesLoadingOrder": module.modules_loading_order,
        "firmwarePath": module.firmware_path,
    }
    container = {
        "modprobe": _given(modprobe),
        "kernelMappings": list(map(_given, mappings)),
        "registryTLS": module.registry_tls and module.registry_tls.stored(),
        "version": module.version,
    }
    return _given(container)


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}
