"""The component that reports whether the Secrets and ConfigMaps of the OTLP settings exist."""

from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult


def plan(snapshot: Snapshot) -> Plan:
    otlp = snapshot.spec.effective_otlp
    if not otlp:
        return Plan()
    missing = references.missing(snapshot.references, references.otlp_sources(snapshot.spec))
    if missing:
        namespace = snapshot.installation.namespace
        message = f"{missing} in the namespace {namespace}; the agents run, but push no telemetry"
        return Plan(condition=ConditionResult("False", "ReferenceMissing", message))
    message = f"the agents are configured to push telemetry over {otlp.protocol}"
    return Plan(condition=ConditionResult("True", "Configured", message))


COMPONENT = Component("OTLPConfigured", [], plan)
