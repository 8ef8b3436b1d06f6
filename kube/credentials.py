"""Finds the API server and our credentials for it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

import aiohttp
from kubernetes.aio.client import Configuration
from kubernetes.aio.config import ConfigException, kube_config, load_incluster_config

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.text import url_host
from gpuyard.kube import exec_plugin
from gpuyard.kube import kubeconfig as kubeconfig_files
from gpuyard.kube.kubeconfig import Context, Entry

_KUBELET_PORT = 10250
_HOME_KUBECONFIG = "~/.kube/config"
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ClientConfig(Configuration):  # type: ignore[misc]
    """Adds impersonation to the `kubernetes` package's settings, which have no place for it."""

    impersonation: Sequence[tuple[str, str]] = ()
    """Every request carries these headers, to act as another user."""


async def load(kubeconfig: str | None, context: str | None = None) -> ClientConfig:
    """Load `kubeconfig` (paths joined by colons), else the pod's service account, else ~/.kube/config."""
    if not (kubeconfig or context) and in_pod():
        return await service_account()
    return await _from_files(kubeconfig or _HOME_KUBECONFIG, context, strict=False)


async def load_strictly(kubeconfig: str) -> ClientConfig:
    """Load a kubeconfig for a daemon on a host, which needs verified TLS and a credential."""
    return await _from_files(kubeconfig, None, strict=True)


def home_kubeconfig() -> str | None:
    """Return ~/.kube/config if it exists. kubectl prefers it to a pod's service account, unlike a daemon."""
    return _HOME_KUBECONFIG if kubeconfig_files.existing(_HOME_KUBECONFIG) else None


def namespace(kubeconfig: str | None, context: str | None) -> str:
    """Return the namespace that kubectl would use."""
    names = kubeconfig or _HOME_KUBECONFIG
    with suppress(GpuyardError), _translate_errors(names):
        if not (kubeconfig or context) and in_pod():
            return _POD_NAMESPACE_FILE.read_text().strip()
        return kubeconfig_files.read(kubeconfig_files.existing(names), context).namespace
    return "default"


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


async def service_account() -> ClientConfig:
    try:
        config = ClientConfig()
        load_incluster_config(config)
    except (ConfigException, OSError) as error:
        raise GpuyardError(f"cannot use the pod's service account: {error}") from None
    return config


async def local_kubelet(host: str) -> ClientConfig:
    """Return settings for the kubelet of the pod's node. Its certificate is mostly self-signed."""
    config = await service_account()
    config.host = f"https://{url_host(host)}:{_KUBELET_PORT}"
    config.verify_ssl = False
    config.refresh_api_key_hook = None
    return config


async def _from_files(names: str, context_name: str | None, *, strict: bool) -> ClientConfig:
    paths = kubeconfig_files.existing(names)
    if not paths:
        advice = "" if strict else "; set KUBECONFIG, or run in a cluster"
        raise GpuyardError(f"there is no kubeconfig at {names}{advice}")
    with _translate_errors(names):
        context = kubeconfig_files.read(paths, context_name)
        problem = (_daemon_context_error(context) if strict else None) or _context_error(context)
    if problem:
        raise GpuyardError(f"the kubeconfig {names} is refused: {problem}")
    with _translate_errors(names):
        config = ClientConfig()
        config.impersonation = _impersonation(context.user)
        chosen = {
            "contexts": [{"name": "", "context": {"cluster": "", "user": "user"}}],
            "clusters": [{"name": "", "cluster": context.cluster}],
            "users": [{"name": "user", "user": await _credential(context)}],
        }
        await kube_config.KubeConfigLoader(chosen, "").load_and_set(config)
    return config


@contextmanager
def _translate_errors(names: str) -> Iterator[None]:
    try:
        yield
    except (GpuyardError, ConfigException, OSError, aiohttp.ClientError) as error:
        raise GpuyardError(f"cannot use the kubeconfig {names}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise GpuyardError(f"{names} does not have the form of a kubeconfig") from None


async def _credential(context: Context) -> Entry:
    """Pick the credential that kubectl would. The `kubernetes` package chooses differently among several."""
    if urlsplit(context.cluster["server"]).scheme != "https":  # kubectl sends none in the clear.
        return {}
    user = dict(context.user)
    if "tokenFile" in user:
        user.pop("token", None)
    plugin = user.pop("exec", None)
    if plugin and not (_has_static_credential(user) or "username" in user):
        return await exec_plugin.credentials(plugin, context.cluster)
    if user.keys() & {"token", "tokenFile"}:
        user.pop("auth-provider", None)
    return user


def _has_static_credential(user: Entry) -> bool:
    pair = all(key in user or f"{key}-data" in user for key in ("client-certificate", "client-key"))
    return pair or "token" in user or "tokenFile" in user


def _impersonation(user: Entry) -> list[tuple[str, str]]:
    headers = [
        *(("Impersonate-Uid", uid) for uid in filter(None, [user.get("as-uid")])),
        *(("Impersonate-Group", group) for group in user.get("as-groups", ())),
    ]
    for key, values in user.get("as-user-extra", {}).items():
        if not isinstance(values, list):
            raise GpuyardError("each value in as-user-extra must be a list")
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    if "as" in user:
        headers.append(("Impersonate-User", user["as"]))
    elif headers:
        raise GpuyardError("as-groups, as-uid and as-user-extra need a user in `as`")
    if not all(value.isprintable() for _, value in headers):
        raise GpuyardError("a name to impersonate has a control character")
    return headers


def _context_error(context: Context) -> str | None:
    cluster = context.cluster
    provider = context.user.get("auth-provider")
    if not cluster.get("server", "").startswith(("https://", "http://")):
        return "its server is not an https:// or http:// URL"
    has_authority = cluster.keys() & {"certificate-authority", "certificate-authority-data"}
    if cluster.get("insecure-skip-tls-verify") and has_authority:
        return "it has both a certificate-authority and insecure-skip-tls-verify"
    if provider and provider.get("name") not in ("oidc", "gcp"):
        return f"the auth-provider {provider.get('name')!r:.60} is not supported; use its exec plugin"
    return None


def _daemon_context_error(context: Context) -> str | None:
    """Return why a daemon must not use the context. Nothing is quoted, since a URL may hold a password."""
    server = context.cluster.get("server", "")
    url = urlsplit(server)
    if url.scheme != "https" or not url.hostname:
        return "its server is not an https:// URL"
    if "@" in url.netloc or "?" in server or "#" in server:
        return "its server's URL has a user, a query or a fragment"
    if context.cluster.get("insecure-skip-tls-verify"):
        return "it turns verification off; give it the right certificate-authority and tls-server-name"
    if not (_has_static_credential(context.user) or context.user.keys() & {"exec", "auth-provider"}):
        return "it has no token, token file, certificate and key, exec plugin or auth provider"
    return None
