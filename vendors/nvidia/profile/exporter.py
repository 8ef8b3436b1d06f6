"""NVIDIA's DCGM Exporter."""

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.names import DOMAIN
from gpuyard.vendors.exporter import VendorExporter, exporter_security_context
from gpuyard.vendors.nvidia.profile.upstream import MONITORING_RESOURCE

_PORT, _LOOPBACK_PORT = 9400, 9401
_FOLDER, _KEY = "/etc/dcgm-metrics", "metrics.csv"


def daemon(spec: PolicySpec, kubelet_root: str) -> VendorExporter:
    settings = spec.dcgm_exporter
    # Not KUBERNETES_ENABLE_DRA: with it the exporter waits for an API version that 1.34 does not serve.
    variables = {"DCGM_EXPORTER_LISTEN": f"127.0.0.1:{_LOOPBACK_PORT}", "DCGM_EXPORTER_KUBERNETES": "true"}
    variables |= {"DCGM_EXPORTER_COLLECTORS": f"{_FOLDER}/{_KEY}"} if settings.config_map_override else {}
    container = {
        "env": [
            {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            *({"name": name, "value": value} for name, value in variables.items()),
        ],
        "securityContext": exporter_security_context(read_only=False),
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {}},
        "volumeMounts": [{"name": "pods", "mountPath": "/var/lib/kubelet/pod-resources", "readOnly": True}],
    }
    return VendorExporter(
        name="dcgm-exporter",
        settings=settings,
        container=container,
        port=_PORT,
        loopback_port=_LOOPBACK_PORT,
        resource=MONITORING_RESOURCE,
        config_folder=_FOLDER,
        config_key=_KEY,
        config=None,
        config_annotation=f"{DOMAIN}/config-hash",
        devices_annotation=f"{DOMAIN}/devices",
        volumes=[{"name": "pods", "hostPath": {"path": f"{kubelet_root}/pod-resources"}}],
    )
