"""How a pod gets what the OTLP settings refer to."""

from typing import Any

from gpuyard.api.clusterpolicy.otlp import Tls, Transport

FOLDER = "/etc/otlp"
CA_FILE, CLIENT_CERT_FILE, CLIENT_KEY_FILE = (
    f"{FOLDER}/{name}" for name in ("ca/ca.crt", "client/tls.crt", "client/tls.key")
)
MOUNT = {"name": "otlp", "mountPath": FOLDER, "readOnly": True}

Source = tuple[str, str, str]
"""`secret` or `configMap`, its name, and a key in it."""


def header_file(index: int) -> str:
    return f"{FOLDER}/headers/{index}"


def files(transport: Transport) -> dict[str, Source]:
    tls = transport.tls or Tls()
    found = {
        header_file(index): ("secret", header.value_from.name, header.value_from.key)
        for index, header in enumerate(transport.headers)
    }
    if tls.ca:
        found[CA_FILE] = "configMap", tls.ca.name, tls.ca.key
    if client := tls.client_cert_secret:
        found |= {
            CLIENT_CERT_FILE: ("secret", client.name, "tls.crt"),
            CLIENT_KEY_FILE: ("secret", client.name, "tls.key"),
        }
    return found


def volumes(transport: Transport | None, *, optional: bool) -> list[dict[str, Any]]:
    """One or none. The kubelet keeps its files current."""
    sources = [
        {kind: {"name": name, "optional": optional, "items": [{"key": key, "path": path[len(FOLDER) + 1 :]}]}}
        for path, (kind, name, key) in (files(transport) if transport else {}).items()
    ]
    return (
        [{"name": MOUNT["name"], "projected": {"defaultMode": 0o400, "sources": sources}}] if sources else []
    )
