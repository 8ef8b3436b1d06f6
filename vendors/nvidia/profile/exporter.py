"""The DaemonSet of NVIDIA's DCGM Exporter."""

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.names import DOMAIN
from gpuyard.vendors.exporter import VendorExporter, exporter_security_context
from gpuyard.vendors.nvidia.profile.upstream import MONITORING_RESOURCE

_PORT = 9400
_LOOPBACK_PORT = 9401
_FOLDER = "/etc/dcgm-metrics"
_KEY = "metrics.csv"


def exporter(spec: PolicySpec, kubelet_root: str) -> VendorExporter:
    settings = spec.dcgm_exporter
    # KUBERNETES_ENABLE_DRA is left unset. With it, the exporter waits for an API version that Kubernetes 1.34
    # does not serve.
    variables = {"DCGM_EXPORTER_LISTEN": f"127.0.0.1:{_LOOPBACK_PORT}", "DCGM_EXPORTER_KUBERNETES": "true"}
    if settings.config_map_override:
        variables["DCGM_EXPORTER_COLLECTORS"] = f"{_FOLDER}/{_KEY}"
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
