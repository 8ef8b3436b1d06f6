"""The agents' OTLP flags, and whether what they refer to exists."""

from gpuyard.api.policy import otlp_files
from gpuyard.api.policy.otlp import Otlp, Tls
from gpuyard.controller import references
from gpuyard.controller.plan import Component, Plan, Verdict
from gpuyard.controller.snapshot import Snapshot


def arguments(gateway: Otlp) -> list[str]:
    transport, tls = gateway.transport, gateway.transport.tls or Tls()
    values = {
        "endpoint": transport.endpoint,
        "protocol": gateway.protocol,
        "ca": tls.ca and otlp_files.AUTHORITY,
        "client-cert": tls.client_cert_secret and otlp_files.CERTIFICATE,
        "client-key": tls.client_cert_secret and otlp_files.KEY,
        "server-name": tls.server_name,
    }
    return [
        *(f"--otlp-{flag}={value}" for flag, value in values.items() if value),
        *(f"--otlp-header={h.name}={otlp_files.header_file(n)}" for n, h in enumerate(transport.headers)),
        *(["--otlp-insecure-skip-verify"] if tls.insecure_skip_verify else []),
    ]


def plan(snapshot: Snapshot) -> Plan:
    if not (gateway := snapshot.spec.gateway):
        return Plan()
    if lack := references.missing(snapshot.references, references.otlp_sources(snapshot.spec)):
        message = (
            f"{lack} in the namespace {snapshot.installation.namespace}; the agents run, but push nothing"
        )
        return Plan(verdict=Verdict("False", "ReferenceMissing", message))
    return Plan(verdict=Verdict("True", "Configured", f"the agents are set to push over {gateway.protocol}"))


COMPONENT = Component("OTLPConfigured", [], plan)
