"""Reads the ConfigMaps that a GPUDriver names."""

import base64
import re

from gpuyard.api.errors import GpuyardError
from gpuyard.api.fields import Reference
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.domain.text import decode
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CONFIG_MAP
from gpuyard.vendors.nvidia.maintenance.driver_mounts import PARAMETER_FILES, DriverConfigs

MAX_FILES = 64
MAX_PARAMETER_CHARACTERS = 8192

_COMMENT = re.compile(r"(^|\s)#.*")


class BadReference(GpuyardError):
    """A ConfigMap is missing or cannot be used, which no retry mends."""


async def read(client: Client, namespace: str, spec: DriverSpec) -> DriverConfigs:
    async def files(field: str, reference: Reference | None) -> dict[str, str]:
        if not reference:
            return {}
        if not (item := await client.get_or_none(CONFIG_MAP.path(namespace, reference.name))):
            raise BadReference(
                f"{field}: there is no ConfigMap {reference.name} in the namespace {namespace}"
            )
        # kubectl stores a file that is not UTF-8, such as one from PowerShell, as binaryData.
        found = {key: decode(base64.b64decode(data)) for key, data in item.get("binaryData", {}).items()}
        found |= item.get("data", {})
        if len(found) > MAX_FILES:
            raise BadReference(f"{field}: the ConfigMap {reference.name} has more than {MAX_FILES} keys")
        return found

    # A precompiled image installs no packages.
    builds = not spec.use_precompiled
    repositories = await files("repoConfig", spec.repo_config) if builds else {}
    certificates = await files("certConfig", spec.cert_config) if builds else {}
    parameters: dict[str, str] = {}
    if reference := spec.kernel_module_config:
        parameters = _module_parameters(reference.name, await files("kernelModuleConfig", reference))
    return DriverConfigs(repositories, certificates, parameters)


def _module_parameters(name: str, files: dict[str, str]) -> dict[str, str]:
    """The image passes each line to modprobe as it is, so a BOM, a CR or a comment would spoil them."""
    subject, parameters = f"kernelModuleConfig: the ConfigMap {name}", dict[str, str]()
    for key, text in sorted(files.items()):
        if (file := key.lower()) not in PARAMETER_FILES:
            raise BadReference(f"{subject} has the key {key}, which is none of {', '.join(PARAMETER_FILES)}")
        lines = [_COMMENT.sub("", line).strip() for line in text.removeprefix("\ufeff").splitlines()]
        lines = [line for line in lines if line]
        if any(line.split()[0] == "options" for line in lines):
            raise BadReference(f"{subject} has an `options` line in {key}; give only NAME=VALUE")
        if lines:
            parameters[file] = parameters.get(file, "") + "".join(f"{line}\n" for line in lines)
        if len(parameters.get(file, "")) > MAX_PARAMETER_CHARACTERS:
            raise BadReference(f"{subject} has more than {MAX_PARAMETER_CHARACTERS} characters in {key}")
    return parameters
