"""Finds the API server and our credentials for it."""

import os
from pathlib import Path
from typing import Any

from kubernetes.aio.client import Configuration
from kubernetes.aio.config import ConfigException, kube_config, load_incluster_config

from gpuyard.api.documents import load_yaml
from gpuyard.api.errors import GpuyardError
from gpuyard.api.text import decode

MAX_BYTES = 4 * 2**20


async def load(kubeconfig: str | None) -> Configuration:
    """From `kubeconfig` (paths joined by colons), else the pod's service account, else ~/.kube/config."""
    configuration = Configuration()
    if not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
        try:
            load_incluster_config(configuration)
        except (ConfigException, OSError) as error:
            raise GpuyardError(f"cannot use the pod's service account: {error}") from None
        return configuration
    names = kubeconfig or "~/.kube/config"
    paths = [path for name in names.split(os.pathsep) if name and (path := Path(name).expanduser()).exists()]
    if not paths:
        raise GpuyardError(f"there is no kubeconfig at {names}; set KUBECONFIG, or run in a cluster")
    try:
        loader = kube_config.KubeConfigLoader(_merged(paths), config_base_path=None)
        await loader.load_and_set(configuration)
    except (ConfigException, OSError) as error:
        raise GpuyardError(f"cannot use the kubeconfig {names}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise GpuyardError(f"{names} does not have the form of a kubeconfig") from None
    return configuration


def _merged(paths: list[Path]) -> object:
    """The client's own reader takes UTF-8 only, and quotes whole entries, tokens too, in its errors."""
    merged: dict[str, object] = {}
    entries: dict[str, dict[str, object]] = {"clusters": {}, "contexts": {}, "users": {}}
    for path in paths:
        document = _read(path)
        if document.get("current-context"):
            merged.setdefault("current-context", document["current-context"])
        for section, named in entries.items():
            for entry in document.get(section) or []:
                node = kube_config.ConfigNode(f"{section}/{entry['name']}", entry, str(path))
                named.setdefault(entry["name"], node)
    merged |= {section: list(named.values()) for section, named in entries.items()}
    return kube_config.ConfigNode("kubeconfig", merged, str(paths[0]))


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise GpuyardError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, too large for a kubeconfig")
    return load_yaml(decode(data), str(path)) or {}
