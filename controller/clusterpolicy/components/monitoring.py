"""The component that creates the Services, ServiceMonitors and alerts for the Prometheus Operator."""

from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.api.json_types import Json
from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.components import alerts
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import AGENT_NAME
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.workloads.exporters import exporter_name
from gpuyard.controller.workloads.pods import AGENT_PORT, METRICS_PORT_NAME
from gpuyard.kube import kinds

_CONTROLLER_PORT = 8081


def plan(snapshot: Snapshot) -> Plan:
    spec = snapshot.spec
    if not spec.prometheus_integration:
        return Plan()
    ports = {AGENT_NAME: AGENT_PORT, CONTROLLER_NAME: _CONTROLLER_PORT}
    checking_tokens = {AGENT_NAME}
    for exporter in snapshot.exporters.values():
        ports[exporter_name(exporter)] = exporter.port
        if exporter.loopback_port:
            checking_tokens.add(exporter_name(exporter))
    objects = [_service(snapshot, name, port) for name, port in ports.items()]
    if not snapshot.serves(kinds.SERVICE_MONITOR):
        message = "the Prometheus Operator is not installed; the ServiceMonitors will be created once it is"
        return Plan(objects, ConditionResult("False", "NotInstalled", message))

    # The Prometheus Operator drops a monitor whose Secret is missing, and the alerts would go with it.
    token_problem = references.missing(snapshot.references, [references.METRICS_TOKEN])
    for name in ports:
        objects.append(_monitor(snapshot, name, with_token=name in checking_tokens and not token_problem))
    namespace = snapshot.installation.namespace
    message = f"the ServiceMonitors in the namespace {namespace} are {', '.join(ports)}"
    if spec.prometheus.alerts and snapshot.serves(kinds.PROMETHEUS_RULE):
        rules = {"groups": alerts.groups(spec)}
        objects.append(kinds.PROMETHEUS_RULE.manifest("gpuyard", namespace, rules, spec.prometheus.labels))
    elif spec.prometheus.alerts:
        message += "; there are no alerts, because the CRD for PrometheusRule is not installed"
    if token_problem:
        cause = f"Prometheus gets no pod names, because {token_problem}; apply the chart again to create it"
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
        # The metrics of a pod that is not ready are the ones that matter most.
        "publishNotReadyAddresses": True,
    }
    labels = snapshot.spec.prometheus.labels | _selector(name)
    return kinds.SERVICE.manifest(name, snapshot.installation.namespace, spec, labels)


def _monitor(snapshot: Snapshot, name: str, *, with_token: bool) -> Json:
    settings = snapshot.spec.prometheus
    namespace = snapshot.installation.namespace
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
    if name != CONTROLLER_NAME:
        # With the target's own labels, an idle GPU would seem to be used by the pod that reports it.
        endpoint["relabelings"].append({"action": "labeldrop", "regex": "namespace|pod|container"})
    spec = {
        "selector": {"matchLabels": _selector(name)},
        "namespaceSelector": {"matchNames": [namespace]},
        "endpoints": [endpoint],
    }
    return kinds.SERVICE_MONITOR.manifest(name, namespace, spec, settings.labels | _selector(name))


COMPONENT = Component("MonitoringReady", [kinds.SERVICE, kinds.SERVICE_MONITOR, kinds.PROMETHEUS_RULE], plan)
