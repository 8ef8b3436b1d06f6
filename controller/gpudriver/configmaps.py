"""Reads the ConfigMaps that a GPUDriver names."""

import base64
import re
from dataclasses import replace

from gpuyard.api.errors import GpuyardError
from gpuyard.api.fields import Reference
from gpuyard.domain.driver_upgrade import DriverConfigs, DriverPool
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CONFIG_MAP
from gpuyard.vendors.maintenance_lookup import driver_provider

MAX_FILES = 64
MAX_PARAMETER_CHARACTERS = 8192

_COMMENT = re.compile(r"(^|\s)#.*")


class _BadReference(GpuyardError):
    """A ConfigMap is missing or cannot be used, which no retry mends."""


async def with_configs(client: Client, namespace: str, pool: DriverPool) -> DriverPool:
    """Return the pool with the contents of its ConfigMaps, or with the reason why one cannot be used."""
    if pool.unreadable:
        return pool
    spec = pool.spec
    repositories: dict[str, str] = {}
    certificates: dict[str, str] = {}
    parameters: dict[str, str] = {}
    try:
        if not spec.use_precompiled:  # A precompiled image installs no packages.
            repositories = await _read_files(client, namespace, "repoConfig", spec.repo_config)
            certificates = await _read_files(client, namespace, "certConfig", spec.cert_config)
        if spec.kernel_module_config:
            files = await _read_files(client, namespace, "kernelModuleConfig", spec.kernel_module_config)
            parameters = _module_parameters(spec.kernel_module_config.name, files)
    except _BadReference as error:
        return replace(pool, bad_reference=str(error))
    return replace(pool, configs=DriverConfigs(repositories, certificates, parameters))


async def _read_files(
    client: Client, namespace: str, field: str, reference: Reference | None
) -> dict[str, str]:
    if not reference:
        return {}
    config_map = await client.get_or_none(CONFIG_MAP.path(namespace, reference.name))
    if not config_map:
        raise _BadReference(f"{field}: there is no ConfigMap {reference.name} in the namespace {namespace}")
    # kubectl stores a file that is not UTF-8 as binaryData. A pod mounts it as it is.
    files = {
        key: base64.b64decode(data).decode("utf-8-sig", errors="replace")
        for key, data in config_map.get("binaryData", {}).items()
    }
    files |= config_map.get("data", {})
    if len(files) > MAX_FILES:
        raise _BadReference(f"{field}: the ConfigMap {reference.name} has more than {MAX_FILES} keys")
    return files


def _module_parameters(name: str, files: dict[str, str]) -> dict[str, str]:
    """The image passes each line to modprobe as it is, so a BOM, a CR or a comment would spoil them."""
    subject = f"kernelModuleConfig: the ConfigMap {name}"
    allowed = driver_provider().parameter_files
    parameters: dict[str, str] = {}
    for key, text in sorted(files.items()):
        file = key.lower()
        if file not in allowed:
            raise _BadReference(f"{subject} has the key {key}, which is none of {', '.join(allowed)}")
        stripped = (_COMMENT.sub("", line).strip() for line in text.removeprefix("\ufeff").splitlines())
        lines = [line for line in stripped if line]
        # A comment may be in any encoding, because it never reaches modprobe.
        if "\0" in text or any("\ufffd" in line for line in lines):
            raise _BadReference(f"{subject} has text in {key} that is not UTF-8; save the file as UTF-8")
        if any(line.split()[0] == "options" for line in lines):
            raise _BadReference(f"{subject} has an `options` line in {key}; give only NAME=VALUE")
        if lines:
            parameters[file] = parameters.get(file, "") + "".join(f"{line}\n" for line in lines)
        if len(parameters.get(file, "")) > MAX_PARAMETER_CHARACTERS:
            raise _BadReference(f"{subject} has more than {MAX_PARAMETER_CHARACTERS} characters in {key}")
    return parameters
