"""The Services and ServiceMonitors through which Prometheus finds us, and the alerts."""

from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.api.json_types import Json
from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.components import alerts
from gpuyard.controller.clusterpolicy.components.agent_pod import NAME
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.workloads.exporters import exporter_name
from gpuyard.controller.workloads.pods import AGENT_PORT, METRICS_PORT_NAME
from gpuyard.kube import kinds

_CONTROLLER_PORT = 8081


def plan(snapshot: Snapshot) -> Plan:
    spec, namespace = snapshot.spec, snapshot.installation.namespace
    if not (spec.resource_monitoring and spec.prometheus_integration):
        return Plan()
    ports = {NAME: AGENT_PORT, CONTROLLER_NAME: _CONTROLLER_PORT}
    ports |= {exporter_name(daemon): daemon.port for daemon in snapshot.exporters.values()}
    objects = [_service(snapshot, name, port) for name, port in ports.items()]
    if not snapshot.serves(kinds.SERVICE_MONITOR):
        message = "the Prometheus Operator is not installed; the ServiceMonitors are made once it is"
        return Plan(objects, ConditionResult("False", "NotInstalled", message))
    # The Prometheus Operator drops a monitor whose Secret is missing, and the alerts would go with it.
    no_token = references.missing(snapshot.references, [references.METRICS_TOKEN])
    guarded = {NAME, *(exporter_name(d) for d in snapshot.exporters.values() if d.loopback_port)}
    objects += [_monitor(snapshot, name, with_token=name in guarded and not no_token) for name in ports]
    message = f"the ServiceMonitors in {namespace} are {', '.join(ports)}"
    if spec.prometheus.alerts and snapshot.serves(kinds.PROMETHEUS_RULE):
        rule = {"groups": alerts.groups(spec)}
        objects.append(kinds.PROMETHEUS_RULE.manifest("gpuyard", namespace, rule, spec.prometheus.labels))
    elif spec.prometheus.alerts:
        message += "; there are no alerts, as the CRD for PrometheusRule is not installed"
    if no_token:
        cause = f"Prometheus gets no names of pods, since {no_token}; apply the chart again to make it"
        return Plan(objects, ConditionResult("False", "NoToken", f"{cause}; {message}"))
    return Plan(objects, ConditionResult("True", "Applied", message))


def _selector(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": name}


def _service(snapshot: Snapshot, name: str, port: int) -> Json:
    spec = {
        "type": "ClusterIP",
        "clusterIP": "None",
        "selector": _selector(name),
        "ports": [{"name": METRICS_PORT_NAME, "port": port, "targetPort": port}],
        # A pod that is not ready is the one to look at.
        "publishNotReadyAddresses": True,
    }
    labels = snapshot.spec.prometheus.labels | _selector(name)
    return kinds.SERVICE.manifest(name, snapshot.installation.namespace, spec, labels)


def _monitor(snapshot: Snapshot, name: str, *, with_token: bool) -> Json:
    settings, namespace = snapshot.spec.prometheus, snapshot.installation.namespace
    endpoint: Json = {
        "port": METRICS_PORT_NAME,
        "path": "/metrics",
        "interval": settings.interval,
        "honorLabels": True,
        "relabelings": [{"sourceLabels": ["__meta_kubernetes_pod_node_name"], "targetLabel": "node"}],
    }
    if with_token:
        _, secret, key = references.METRICS_TOKEN
        endpoint["authorization"] = {"type": "Bearer", "credentials": {"name": secret, "key": key}}
    if name != CONTROLLER_NAME:  # Or a GPU that no pod has would seem to be had by the pod that reports it.
        endpoint["relabelings"].append({"action": "labeldrop", "regex": "namespace|pod|container"})
    spec = {
        "selector": {"matchLabels": _selector(name)},
        "namespaceSelector": {"matchNames": [namespace]},
        "endpoints": [endpoint],
    }
    return kinds.SERVICE_MONITOR.manifest(name, namespace, spec, settings.labels | _selector(name))


COMPONENT = Component("MonitoringReady", [kinds.SERVICE, kinds.SERVICE_MONITOR, kinds.PROMETHEUS_RULE], plan)
