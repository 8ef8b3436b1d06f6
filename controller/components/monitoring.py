"""The Service and the ServiceMonitor through which Prometheus finds the agents."""

from gpuyard.controller import kinds
from gpuyard.controller.components.agent import AGENT_LABELS
from gpuyard.controller.components.agent_pod import NAME, PORT, PORT_NAME
from gpuyard.controller.plan import Component, Plan, Verdict
from gpuyard.controller.snapshot import Snapshot


def plan(snapshot: Snapshot) -> Plan:
    spec, namespace = snapshot.spec, snapshot.installation.namespace
    if not (spec.resource_monitoring and spec.prometheus_integration):
        return Plan()
    labels = spec.prometheus.labels | AGENT_LABELS
    service = {
        "type": "ClusterIP",
        "clusterIP": "None",
        "selector": AGENT_LABELS,
        "ports": [{"name": PORT_NAME, "port": PORT, "targetPort": PORT_NAME}],
        # An agent that is not ready is the one to look at.
        "publishNotReadyAddresses": True,
    }
    objects = [kinds.SERVICE.new(NAME, namespace, service, labels)]
    if not snapshot.serves(kinds.SERVICE_MONITOR):
        message = "the Prometheus Operator is not installed; the ServiceMonitor is made once it is"
        return Plan(objects, Verdict("False", "NotInstalled", message))
    endpoint = {
        "port": PORT_NAME,
        "path": "/metrics",
        "interval": spec.prometheus.interval,
        "honorLabels": True,
        "relabelings": [{"sourceLabels": ["__meta_kubernetes_pod_node_name"], "targetLabel": "node"}],
    }
    monitor = {
        "selector": {"matchLabels": AGENT_LABELS},
        "namespaceSelector": {"matchNames": [namespace]},
        "endpoints": [endpoint],
    }
    objects.append(kinds.SERVICE_MONITOR.new(NAME, namespace, monitor, labels))
    return Plan(objects, Verdict("True", "Applied", f"the ServiceMonitor is {namespace}/{NAME}"))


COMPONENT = Component("MonitoringReady", [kinds.SERVICE, kinds.SERVICE_MONITOR], plan)
