"""Defines the Grafana dashboards, which `make generate` writes into the chart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_SIZES = {"stat": (4, 4), "timeseries": (12, 8), "table": (24, 8)}
_HIDDEN_COLUMNS = ("Time", "Value", "__name__")
_GPU = "node, slot"
"""The labels that identify one GPU."""
_PARTITION = f"{_GPU}, partition"
"""The labels that identify one MIG instance."""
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

    def with_partitions(title: str, metric: str, unit: str) -> Panel:
        whole = panel(title, metric, unit).query
        partitions = f"max by ({_PARTITION}, profile) (gpuyard_gpu_partition_{metric}{{{where}}})"
        return Panel(
            title, f"{whole} or {partitions}", unit=unit, legend="{{slot}} {{profile}} {{partition}}"
        )

    return [
        panel("Healthy", "healthy", "bool"),
        with_partitions("Utilisation", "utilization_ratio", "percentunit"),
        with_partitions("Memory in use", "memory_used_bytes", "bytes"),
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


def _node_panels() -> list[Panel]:
    where = 'node="$node"'
    shares = f"gpuyard_gpu_holder_partition_share_ratio{{{where}}}"
    pods = f"max by ({_PARTITION}, profile, namespace, pod) ({shares})"
    return [*_gpu_panels(where), _table("Pods on MIG instances", pods)]


def _of_partition(metric: str) -> str:
    return f"max by ({_PARTITION}) (gpuyard_gpu_partition_{metric})"


def _fleet_panels() -> list[Panel]:
    partitioned = f"sum by ({_GPU}) ({_of_partition('utilization_ratio')} * {_of_partition('size_ratio')})"
    return [
        _stat("GPUs", "count(gpuyard_gpu_info)"),
        _stat("In use", f"count(max by ({_GPU}) (gpuyard_gpu_pods) > 0) or vector(0)"),
        _stat("Unhealthy", "sum(1 - gpuyard_gpu_healthy)"),
        _stat("Cordoned", "sum(gpuyard_gpu_cordoned)"),
        _stat(
            "Utilisation",
            f"avg(max by ({_GPU}) (gpuyard_gpu_utilization_ratio) or {partitioned})",
            "percentunit",
        ),
        _stat("Power", "sum(gpuyard_gpu_power_watts)", "watt"),
        _table("Faults", f"max by ({_GPU}, serial, kind) (gpuyard_gpu_fault)"),
        Panel("GPUs by state", "sum by (state) (gpuyard_agent_gpus) > 0", legend="{{state}}"),
        Panel("GPUs by model", "count by (model) (gpuyard_gpu_info)", legend="{{model}}"),
        Panel("GPUs by namespace", f"sum by (namespace) ({_gpu_shares('')})", legend="{{namespace}}"),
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


def _pod_shares(where: str) -> tuple[str, str]:
    """Return the queries for the pods' shares of GPUs that are not partitioned, and of MIG instances."""
    of_gpus = f"max by ({_GPU}, namespace, pod) (gpuyard_gpu_holder_share_ratio{{{where}}})"
    return (
        f"({of_gpus} unless on ({_GPU}) gpuyard_gpu_partition_size_ratio)",
        f"max by ({_PARTITION}, namespace, pod) (gpuyard_gpu_holder_partition_share_ratio{{{where}}})",
    )


def _gpu_shares(where: str) -> str:
    """Return the query for each pod's fractions of GPUs, in which a MIG instance counts by its size."""
    of_gpus, of_partitions = _pod_shares(where)
    return f"({of_gpus} or {of_partitions} * on ({_PARTITION}) group_left () {_of_partition('size_ratio')})"


def _tenant_panels() -> list[Panel]:
    where = 'namespace="$namespace"'
    share = _gpu_shares(where)
    of_gpus, of_partitions = _pod_shares(where)

    def times_gpus(shares: str, metric: str) -> str:
        return f"{shares} * on ({_GPU}) group_left () max by ({_GPU}) (gpuyard_gpu_{metric})"

    def times_partitions(shares: str, metric: str) -> str:
        return f"{shares} * on ({_PARTITION}) group_left () {_of_partition(metric)}"

    busy = f"({times_gpus(of_gpus, 'utilization_ratio')} or {times_partitions(share, 'utilization_ratio')})"
    used = "memory_used_bytes"
    memory = f"{times_gpus(of_gpus, used)} or {times_partitions(of_partitions, used)}"
    power = times_gpus(share, "power_watts")
    return [
        _stat("GPUs", f"sum({share})"),
        _stat("Busy GPUs", f"sum({busy})"),
        _stat("Power", f"sum({power})", "watt"),
        _table("Pods", f"max by (pod, container, {_GPU}, serial) (gpuyard_gpu_holder_info{{{where}}})"),
        _table(
            "Pods on an unhealthy GPU",
            f"sum by ({_GPU}, pod) ({share}) and on ({_GPU}) gpuyard_gpu_healthy == 0",
        ),
        Panel("GPUs", f"sum by (pod) ({share})", legend="{{pod}}"),
        Panel(
            "Utilisation",
            f"sum by (pod) ({busy}) / sum by (pod) ({share})",
            unit="percentunit",
            legend="{{pod}}",
        ),
        Panel("Memory in use", f"sum by (pod) ({memory})", unit="bytes", legend="{{pod}}"),
        Panel("Power", f"sum by (pod) ({power})", unit="watt", legend="{{pod}}"),
    ]


def dashboards() -> dict[str, Json]:
    return {
        "fleet": _dashboard("fleet", "Fleet", _fleet_panels(), {}),
        "node": _dashboard("node", "Node", _node_panels(), {"node": "gpuyard_gpu_info"}),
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
