"""Defines the Grafana dashboards, which `make generate` writes into the chart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_SIZES = {"stat": (4, 4), "timeseries": (12, 8), "table": (24, 8)}
_HIDDEN_COLUMNS = ("Time", "Value", "__name__")
_GPU = "node, slot"
"""The labels that identify one GPU."""
_GRID_WIDTH = 24


@dataclass(frozen=True)
class Panel:
    title: str
    query: str
    kind: str = "timeseries"
    unit: str = "short"
    legend: str = ""


def _stat(title: str, query: str, unit: str = "short") -> Panel:
    return Panel(title, query, "stat", unit)


def _table(title: str, query: str) -> Panel:
    return Panel(title, query, "table")


def _sensor_panels(where: str) -> list[Panel]:
    def panel(title: str, metric: str, unit: str, label: str = "", *, rate: bool = False) -> Panel:
        series = f"gpuyard_gpu_{metric}{{{where}}}"
        by = f"{_GPU}, {label}" if label else _GPU
        if rate:
            series = f"rate({series}[$__rate_interval])"
        legend = "{{slot}} {{" + label + "}}" if label else "{{slot}}"
        return Panel(title, f"max by ({by}) ({series})", unit=unit, legend=legend)

    return [
        panel("Healthy", "healthy", "bool"),
        panel("Utilisation", "utilization_ratio", "percentunit"),
        panel("Memory in use", "memory_used_bytes", "bytes"),
        panel("Temperature", "temperature_celsius", "celsius", "sensor"),
        panel("Power", "power_watts", "watt"),
        panel("Clocks", "clock_hertz", "hertz", "domain"),
        panel("Throttled", "throttled", "bool", "reason"),
        panel("PCIe traffic", "pcie_bytes_per_second", "Bps", "direction"),
        panel("NVLink traffic", "nvlink_bytes_total", "Bps", "direction", rate=True),
        panel("NVLink errors", "nvlink_errors_total", "short", "type"),
        panel("ECC errors since the last reset", "ecc_errors_total", "short", "type"),
        panel("Xids", "xid_errors_total", "short", "xid"),
    ]


def _gpu_panels(where: str) -> list[Panel]:
    """Return the panels for the GPUs that match the label selector `where`."""
    return [
        _table(
            "Cards", f"max by ({_GPU}, model, serial, uuid, driver_version) (gpuyard_gpu_info{{{where}}})"
        ),
        _table("Faults", f"max by ({_GPU}, serial, kind) (gpuyard_gpu_fault{{{where}}})"),
        _table("Pods", f"max by ({_GPU}, namespace, pod, container) (gpuyard_gpu_holder_info{{{where}}})"),
        *_sensor_panels(where),
    ]


def _fleet_panels() -> list[Panel]:
    return [
        _stat("GPUs", "count(gpuyard_gpu_info)"),
        _stat("In use", f"count(max by ({_GPU}) (gpuyard_gpu_pods) > 0) or vector(0)"),
        _stat("Unhealthy", "sum(1 - gpuyard_gpu_healthy)"),
        _stat("Cordoned", "sum(gpuyard_gpu_cordoned)"),
        _stat("Utilisation", "avg(gpuyard_gpu_utilization_ratio)", "percentunit"),
        _stat("Power", "sum(gpuyard_gpu_power_watts)", "watt"),
        _table("Faults", f"max by ({_GPU}, serial, kind) (gpuyard_gpu_fault)"),
        Panel("GPUs by state", "sum by (state) (gpuyard_agent_gpus) > 0", legend="{{state}}"),
        Panel("GPUs by model", "count by (model) (gpuyard_gpu_info)", legend="{{model}}"),
        Panel(
            "GPUs by namespace", "sum by (namespace) (gpuyard_gpu_holder_share_ratio)", legend="{{namespace}}"
        ),
        Panel("Xids so far", "sum by (xid) (gpuyard_gpu_xid_errors_total)", legend="Xid {{xid}}"),
        Panel(
            "The ten hottest",
            f'topk(10, max by ({_GPU}) (gpuyard_gpu_temperature_celsius{{sensor="core"}}))',
            unit="celsius",
            legend="{{node}} {{slot}}",
        ),
        Panel(
            "The kubelet's calls, 99th percentile",
            "histogram_quantile(0.99, sum by (le, call) "
            "(rate(gpuyard_agent_call_duration_seconds_bucket[$__rate_interval])))",
            unit="s",
            legend="{{call}}",
        ),
    ]


def _tenant_panels() -> list[Panel]:
    share = f'max by ({_GPU}, pod) (gpuyard_gpu_holder_share_ratio{{namespace="$namespace"}})'

    def by_pod(metric: str) -> str:
        return f"sum by (pod) ({share} * on ({_GPU}) group_left () max by ({_GPU}) (gpuyard_gpu_{metric}))"

    return [
        _stat("GPUs", f"sum({share})"),
        _stat("Busy GPUs", f"sum({by_pod('utilization_ratio')})"),
        _stat("Power", f"sum({by_pod('power_watts')})", "watt"),
        _table(
            "Pods",
            f'max by (pod, container, {_GPU}, serial) (gpuyard_gpu_holder_info{{namespace="$namespace"}})',
        ),
        _table("Pods on an unhealthy GPU", f"{share} and on ({_GPU}) gpuyard_gpu_healthy == 0"),
        Panel("GPUs", f"sum by (pod) ({share})", legend="{{pod}}"),
        Panel(
            "Utilisation",
            f"{by_pod('utilization_ratio')} / sum by (pod) ({share})",
            unit="percentunit",
            legend="{{pod}}",
        ),
        Panel("Memory in use", by_pod("memory_used_bytes"), unit="bytes", legend="{{pod}}"),
        Panel("Power", by_pod("power_watts"), unit="watt", legend="{{pod}}"),
    ]


def dashboards() -> dict[str, Json]:
    return {
        "fleet": _dashboard("fleet", "Fleet", _fleet_panels(), {}),
        "node": _dashboard("node", "Node", _gpu_panels('node="$node"'), {"node": "gpuyard_gpu_info"}),
        "gpu": _dashboard("gpu", "One GPU", _gpu_panels('serial="$serial"'), {"serial": "gpuyard_gpu_info"}),
        "tenant": _dashboard("tenant", "Tenant", _tenant_panels(), {"namespace": "gpuyard_gpu_holder_info"}),
    }


def _dashboard(name: str, title: str, panels: Sequence[Panel], variables: Mapping[str, str]) -> Json:
    """Lay the panels out in rows. `variables` has, for each label to choose by, a metric that carries it."""
    choices = [
        {"name": label, "type": "query", "datasource": _SOURCE, "refresh": 2, "sort": 1}
        | {"query": f"label_values({metric}, {label})"}
        for label, metric in variables.items()
    ]
    placed = []
    x = 0
    y = 0
    tallest = 0
    for number, panel in enumerate(panels, 1):
        width, height = _SIZES[panel.kind]
        if x + width > _GRID_WIDTH:
            x = 0
            y = y + tallest
        placed.append(_panel(panel) | {"id": number, "gridPos": {"x": x, "y": y, "w": width, "h": height}})
        x = x + width
        tallest = height
    return {
        "uid": f"gpuyard-{name}",
        "title": f"gpuyard: {title}",
        "tags": ["gpuyard"],
        "schemaVersion": 39,
        "time": {"from": "now-6h", "to": "now"},
        "refresh": "1m",
        "links": [{"type": "dashboards", "tags": ["gpuyard"], "keepTime": True}],
        "templating": {
            "list": [{"name": "datasource", "type": "datasource", "query": "prometheus"}, *choices]
        },
        "panels": placed,
    }


def _panel(panel: Panel) -> Json:
    target: Json = {"refId": "A", "expr": panel.query, "instant": panel.kind != "timeseries"}
    target |= {"format": "table"} if panel.kind == "table" else {"legendFormat": panel.legend}
    hide_columns = [{"id": "organize", "options": {"excludeByName": dict.fromkeys(_HIDDEN_COLUMNS, True)}}]
    return {
        "type": panel.kind,
        "title": panel.title,
        "datasource": _SOURCE,
        "fieldConfig": {"defaults": {"unit": panel.unit}, "overrides": []},
        "targets": [target],
        **({"transformations": hide_columns} if panel.kind == "table" else {}),
    }
