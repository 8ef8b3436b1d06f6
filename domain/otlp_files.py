"""Mounts the Secrets and ConfigMaps that a policy's OTLP settings name into a pod, as files."""

from typing import Any

from gpuyard.api.clusterpolicy.otlp import Tls, Transport

FOLDER = "/etc/otlp"
CA_FILE = f"{FOLDER}/ca/ca.crt"
CLIENT_CERT_FILE = f"{FOLDER}/client/tls.crt"
CLIENT_KEY_FILE = f"{FOLDER}/client/tls.key"
MOUNT = {"name": "otlp", "mountPath": FOLDER, "readOnly": True}

Source = tuple[str, str, str]
"""Where a file comes from: `secret` or `configMap`, the object's name, and a key in it."""


def header_file(index: int) -> str:
    """Return the path of the file that holds the value of the header at that index."""
    return f"{FOLDER}/headers/{index}"


def files(transport: Transport) -> dict[str, Source]:
    """Return the source of each file that these settings need, by the file's path in the pod."""
    tls = transport.tls or Tls()
    found = {
        header_file(index): ("secret", header.value_from.name, header.value_from.key)
        for index, header in enumerate(transport.headers)
    }
    if tls.ca:
        found[CA_FILE] = "configMap", tls.ca.name, tls.ca.key
    if tls.client_cert_secret:
        found[CLIENT_CERT_FILE] = "secret", tls.client_cert_secret.name, "tls.crt"
        found[CLIENT_KEY_FILE] = "secret", tls.client_cert_secret.name, "tls.key"
    return found


def volumes(transport: Transport | None, *, optional: bool) -> list[dict[str, Any]]:
    """Return a list with the one projected volume, or an empty list if no file is needed.

    The kubelet keeps the volume's files up to date, so credentials can be rotated without a restart.
    """
    needed = files(transport) if transport else {}
    if not needed:
        return []
    sources = []
    for path, (kind, name, key) in needed.items():
        item = {"key": key, "path": path.removeprefix(f"{FOLDER}/")}
        sources.append({kind: {"name": name, "optional": optional, "items": [item]}})
    return [{"name": MOUNT["name"], "projected": {"defaultMode": 0o400, "sources": sources}}]
