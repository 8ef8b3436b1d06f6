"""Finds the API server and our credentials for it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kubernetes.aio.client import Configuration
from kubernetes.aio.config import ConfigException, kube_config, load_incluster_config

from gpuyard.api.documents import load_yaml
from gpuyard.api.errors import GpuyardError
from gpuyard.api.text import decode, url_host

MAX_BYTES = 4 * 2**20

_KUBELET_PORT = 10250
_USUAL = "~/.kube/config"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PARTS = ("cluster", "user")


async def load(kubeconfig: str | None, context: str | None = None) -> Configuration:
    """From `kubeconfig` (paths joined by colons), else the pod's service account, else ~/.kube/config."""
    if not (kubeconfig or context) and in_pod():
        return await service_account()
    return await _from_files(kubeconfig or _USUAL, context, strict=False)


async def load_strictly(kubeconfig: str) -> Configuration:
    """For a daemon on a host: only verified TLS, and only with a credential."""
    return await _from_files(kubeconfig, None, strict=True)


def namespace(kubeconfig: str | None, context: str | None) -> str:
    """The one that kubectl would take."""
    with suppress(GpuyardError, OSError, ConfigException, AttributeError, KeyError, TypeError, ValueError):
        if not (kubeconfig or context) and in_pod():
            return _OWN_NAMESPACE.read_text().strip()
        if paths := _existing(kubeconfig or _USUAL):
            current = kube_config.KubeConfigLoader(_merged(paths), context).current_context
            return str(current["context"].get("namespace") or "default")
    return "default"


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


async def service_account() -> Configuration:
    try:
        load_incluster_config(configuration := Configuration())
    except (ConfigException, OSError) as error:
        raise GpuyardError(f"cannot use the pod's service account: {error}") from None
    return configuration


async def own_kubelet(host: str) -> Configuration:
    """From a pod. A kubelet's certificate is mostly self-signed, so it cannot be verified."""
    configuration = await service_account()
    configuration.host = f"https://{url_host(host)}:{_KUBELET_PORT}"
    configuration.verify_ssl, configuration.refresh_api_key_hook = False, None
    return configuration


async def _from_files(names: str, context: str | None, *, strict: bool) -> Configuration:
    configuration = Configuration()
    if not (paths := _existing(names)):
        advice = "" if strict else "; set KUBECONFIG, or run in a cluster"
        raise GpuyardError(f"there is no kubeconfig at {names}{advice}")
    try:
        merged = _merged(paths)
        loader = kube_config.KubeConfigLoader(merged, context, config_base_path=None)
        if strict and (flaw := _flaw(*(_in_use(merged, loader.current_context, part) for part in _PARTS))):
            raise GpuyardError(f"the kubeconfig {names} is refused: {flaw}")
        await loader.load_and_set(configuration)
    except (ConfigException, OSError) as error:
        raise GpuyardError(f"cannot use the kubeconfig {names}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise GpuyardError(f"{names} does not have the form of a kubeconfig") from None
    return configuration


def _existing(names: str) -> list[Path]:
    return [path for name in names.split(os.pathsep) if name and (path := Path(name).expanduser()).exists()]


def _in_use(merged: Any, context: dict[str, Any], part: str) -> dict[str, Any]:
    name = context["context"].get(part)
    return next((dict(node.value[part]) for node in merged.value[f"{part}s"] if node["name"] == name), {})


def _flaw(cluster: dict[str, Any], user: dict[str, Any]) -> str | None:
    """It quotes nothing, since a URL may hold a password."""
    server = str(cluster.get("server", ""))
    url = urlsplit(server)
    if url.scheme != "https" or not url.hostname:
        return "its server is not an https:// URL"
    if "@" in url.netloc or "?" in server or "#" in server:
        return "its server's URL has a user, a query or a fragment"
    if cluster.get("insecure-skip-tls-verify"):
        return "it turns verification off; give it the right certificate-authority and tls-server-name"
    pair = all(user.get(key) or user.get(f"{key}-data") for key in ("client-certificate", "client-key"))
    if not (pair or any(map(user.get, ("token", "tokenFile", "exec", "auth-provider")))):
        return "it has no token, token file, certificate and key, exec plugin or auth provider"
    return None


def _merged(paths: list[Path]) -> Any:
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
