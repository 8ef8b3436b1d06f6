"""The DaemonSet and configuration of Intel's XPU Manager, version 2, which is an OpenTelemetry collector."""

import json
import re

from gpuyard.api.clusterpolicy.otlp import Otlp, Tls
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.domain import otlp_files
from gpuyard.vendors.exporter import VendorExporter, exporter_security_context
from gpuyard.vendors.intel.profile.upstream import DRIVER

_PORT = 8080
_FOLDER = "/etc/xpumd"
_KEY = "config.yaml"
_LOG_LEVELS = ("error", "warn", "info", "debug")


def exporter(spec: PolicySpec, kubelet_root: str) -> VendorExporter:
    transport = spec.effective_otlp.transport if spec.effective_otlp else None
    files = otlp_files.volumes(transport, optional=False)
    mounts: list[Json] = [{"name": "run", "mountPath": "/run/xpumd"}]
    if files:
        mounts.append(otlp_files.MOUNT)
    container = {
        "args": [f"--config={_FOLDER}/{_KEY}"],
        "env": [
            {"name": f"OTLP_HEADER_{index}", "valueFrom": {"secretKeyRef": header.value_from.stored()}}
            for index, header in enumerate(transport.headers if transport else ())
        ],
        "securityContext": exporter_security_context(read_only=True),
        "resources": {
            "requests": {"cpu": "10m", "memory": "128Mi"},
            "limits": {"cpu": "100m", "memory": "512Mi"},
        },
        "volumeMounts": mounts,
    }
    return VendorExporter(
        name="xpu-manager",
        settings=spec.xpu,
        container=container,
        port=_PORT,
        resource=f"{DRIVER}/{spec.xpu.monitoring_resource}",
        config_folder=_FOLDER,
        config_key=_KEY,
        config=json.dumps(_config(spec), indent=1),
        config_annotation=f"{DRIVER}/xpum-otel-config-hash",
        devices_annotation=f"{DRIVER}/xpum-devices",
        volumes=[{"name": "run", "emptyDir": {}}, *files],
        node_selector={"kubernetes.io/arch": "amd64"},
        pushes_otlp=True,
    )


def _config(spec: PolicySpec) -> Json:
    is_2_0 = re.search(r":v?2\.0\b[^/]*$", spec.xpu.image or "")
    receiver, processor = ("intelxpu", "intelxpustatus") if is_2_0 else ("intel_xpu", "intel_xpu_status")
    limits = {
        "gpu": spec.health.core_temperature_threshold,
        "memory": spec.health.memory_temperature_threshold,
    }
    gateway = _otlp_exporter(spec.effective_otlp) if spec.effective_otlp else {}
    pipelines = {
        "metrics": {"receivers": [receiver], "processors": [processor], "exporters": ["prometheus", *gateway]}
    }
    if gateway:
        pipelines["logs"] = {"receivers": [receiver], "exporters": list(gateway)}
    # XPU Manager refuses a collection interval that has fewer than two samples.
    intervals = {
        "collection_interval": f"{max(spec.health.check_interval_seconds, 2)}s",
        "sampling_interval": "1s",
    }
    return {
        "receivers": {receiver: intervals},
        "processors": {processor: {"rules": [_temperature_rule(*limit) for limit in limits.items()]}},
        "exporters": {"prometheus": {"endpoint": f"0.0.0.0:{_PORT}"}, **gateway},
        "service": {
            "telemetry": {"logs": {"level": _LOG_LEVELS[spec.xpu.log_level]}},
            "pipelines": pipelines,
        },
    }


def _temperature_rule(sensor: str, celsius: int) -> Json:
    return {
        "name": f"{sensor} temperature",
        "source_metric": "hw.temperature",
        "component_filters": [{"key": "hw.sensor_location", "values": [sensor]}],
        "copy_attributes": ["hw.id", "hw.name", "pci.bdf", "hw.sensor_location", "com.intel.subdevice_id"],
        "add_attributes": {"hw.type": "temperature"},
        "states": [
            {"state_name": "ok"},
            {"state_name": "critical", "conditions": [{"value": float(celsius)}]},
        ],
    }


def _otlp_exporter(gateway: Otlp) -> Json:
    """Return the collector's OTLP exporter. Each `$` of the user's is doubled, or it would be expanded."""
    transport = gateway.transport
    tls = gateway.transport.tls or Tls()
    settings = {
        "insecure": transport.endpoint.lower().startswith("http://"),
        "ca_file": tls.ca and otlp_files.CA_FILE,
        "cert_file": tls.client_cert_secret and otlp_files.CLIENT_CERT_FILE,
        "key_file": tls.client_cert_secret and otlp_files.CLIENT_KEY_FILE,
        "server_name_override": tls.server_name,
        "insecure_skip_verify": tls.insecure_skip_verify,
    }
    exporter = {
        "endpoint": transport.endpoint.replace("$", "$$"),
        "headers": {header.name: f"${{env:OTLP_HEADER_{n}}}" for n, header in enumerate(transport.headers)},
        "tls": {name: value for name, value in settings.items() if value},
    }
    return {f"otlp_{gateway.protocol}": exporter}
