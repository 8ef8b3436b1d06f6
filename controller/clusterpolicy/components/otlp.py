"""The agents' OTLP flags, and whether what they refer to exists."""

from gpuyard.api.clusterpolicy.otlp import Otlp, Tls
from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.domain import otlp_files


def arguments(gateway: Otlp) -> list[str]:
    transport, tls = gateway.transport, gateway.transport.tls or Tls()
    values = {
        "endpoint": transport.endpoint,
        "protocol": gateway.protocol,
        "ca": tls.ca and otlp_files.CA_FILE,
        "client-cert": tls.client_cert_secret and otlp_files.CLIENT_CERT_FILE,
        "client-key": tls.client_cert_secret and otlp_files.CLIENT_KEY_FILE,
        "server-name": tls.server_name,
    }
    return [
        *(f"--otlp-{flag}={value}" for flag, value in values.items() if value),
        *(f"--otlp-header={h.name}={otlp_files.header_file(n)}" for n, h in enumerate(transport.headers)),
        *(["--otlp-insecure-skip-verify"] if tls.insecure_skip_verify else []),
    ]


def plan(snapshot: Snapshot) -> Plan:
    if not (gateway := snapshot.spec.effective_otlp):
        return Plan()
    if lack := references.missing(snapshot.references, references.otlp_sources(snapshot.spec)):
        message = (
            f"{lack} in the namespace {snapshot.installation.namespace}; the agents run, but push nothing"
        )
        return Plan(condition=ConditionResult("False", "ReferenceMissing", message))
    return Plan(
        condition=ConditionResult("True", "Configured", f"the agents are set to push over {gateway.protocol}")
    )


COMPONENT = Component("OTLPConfigured", [], plan)
