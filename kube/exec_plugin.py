"""Runs a kubeconfig's credential plugin as kubectl does.

The Kubernetes client's own runner hides a plugin's prompts, and goes on anonymously when it fails.
"""

import asyncio
import base64
import json
import os
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_json
from gpuyard.kube.kubeconfig import Entry

_CLUSTER_FIELDS = (
    *("server", "tls-server-name", "insecure-skip-tls-verify"),
    *("certificate-authority-data", "proxy-url", "disable-compression"),
)
_EXTENSION = "client.authentication.k8s.io/exec"
_PAIR = {"client-certificate-data": "clientCertificateData", "client-key-data": "clientKeyData"}


async def credentials(plugin: Entry, cluster: Entry) -> Entry:
    """Run the plugin, and return its credential in the form of a kubeconfig's user."""
    if not plugin.keys() >= {"command", "apiVersion"}:
        raise GpuyardError("its exec plugin needs a command and an apiVersion")
    subject = f"its exec plugin {plugin['command']}"
    mode = plugin.get("interactiveMode")
    interactive = mode != "Never" and os.isatty(0)
    if mode == "Always" and not interactive:
        raise GpuyardError(f"{subject} has interactiveMode Always, and standard input is not a terminal")
    spec: Entry = {"interactive": interactive}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    head = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential"}
    environment = {variable["name"]: variable.get("value", "") for variable in plugin.get("env", ())}
    try:
        process = await asyncio.create_subprocess_exec(
            plugin["command"],
            *plugin.get("args", ()),
            env=os.environ | environment | {"KUBERNETES_EXEC_INFO": json.dumps(head | {"spec": spec})},
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
    except OSError as error:
        hint = f". {' '.join(plugin['installHint'].split())}" if "installHint" in plugin else ""
        raise GpuyardError(f"{subject} cannot be started: {error.strerror}{hint}") from None
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise GpuyardError(f"{subject} failed with exit code {process.returncode}")
    user = _user(output, head)
    if not user:
        raise GpuyardError(f"{subject} printed no {head['apiVersion']} ExecCredential with a credential")
    return user


def _cluster_info(cluster: Entry) -> Entry:
    info = {key: cluster[key] for key in _CLUSTER_FIELDS if key in cluster}
    if path := cluster.get("certificate-authority"):
        info.setdefault("certificate-authority-data", base64.b64encode(Path(path).read_bytes()).decode())
    extensions = {entry["name"]: entry.get("extension") for entry in cluster.get("extensions", ())}
    return info | {"config": extensions.get(_EXTENSION)}


def _user(output: bytes, head: Entry) -> Entry:
    try:
        answer = load_json(output)
        status = answer["status"] if head.items() <= answer.items() else {}
        user = {"token": status["token"]} if status.get("token") else {}
        if any(map(status.get, _PAIR.values())):
            user |= {key: base64.b64encode(status[name].encode()).decode() for key, name in _PAIR.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
    return user
