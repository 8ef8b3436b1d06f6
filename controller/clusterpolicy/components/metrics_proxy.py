"""Builds the sidecar that hides the pod names in a vendor's metrics from callers without a token."""

from gpuyard.api.json_types import Json
from gpuyard.controller.config import Installation
from gpuyard.controller.workloads.pods import METRICS_PORT_NAME
from gpuyard.vendors.exporter import VendorExporter

ACCOUNT = "gpuyard-metrics-proxy"

# Kubernetes would mount the token in every container, but the vendor's container must not have it.
TOKEN_VOLUME: Json = {
    "name": "proxy-token",
    "projected": {
        "sources": [
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        ]
    },
}

_TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"


def container(installation: Installation, exporter: VendorExporter) -> Json:
    return {
        "name": "metrics-proxy",
        "image": installation.image,
        "imagePullPolicy": installation.pull_policy,
        "args": [
            "metrics-proxy",
            f"--exporter-port={exporter.loopback_port}",
            f"--metrics-port={exporter.port}",
        ],
        "ports": [{"name": METRICS_PORT_NAME, "containerPort": exporter.port}],
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": METRICS_PORT_NAME}, "periodSeconds": 2},
        "resources": {"requests": {"cpu": "5m", "memory": "64Mi"}},
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": [{"name": TOKEN_VOLUME["name"], "mountPath": _TOKEN_FOLDER, "readOnly": True}],
    }
