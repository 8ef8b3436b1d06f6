"""Turns a ClusterPolicy into the agent's command-line arguments."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from gpuyard.api.clusterpolicy.otlp import Otlp, Tls
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.clusterpolicy.components.agent_config import agent_config
from gpuyard.domain import otlp_files
from gpuyard.vendors.registry import vendor_settings

METADATA_DIR = "/metadata"
"""Where the agent's container mounts the node's directory for the metadata file."""
LAYOUTS_DIR = "/etc/mig"
"""Where the agent's container mounts the ConfigMap that `layout_config_map` names."""
PLUGIN_CONFIGS_DIR = "/etc/device-plugin"
"""Where the agent's container mounts the ConfigMap that `plugin_config_map` names."""

_LOG_LEVELS = ("warning", "info", "info", "debug", "debug")


def arguments(spec: PolicySpec) -> list[str]:
    """A setting goes into `--policy-config`, and has a flag of its own only if it names a mounted file."""
    flags = [
        f"--policy-config={agent_config(spec).to_json()}",
        f"--log-level={_LOG_LEVELS[spec.agent_log_level]}",
    ]
    metadata_file = spec.inventory.metadata_file
    if metadata_file.enabled:
        flags.append(f"--output-path={METADATA_DIR}/{PurePosixPath(metadata_file.path).name}")
    if layout_config_map(spec):
        flags.append(f"--mig-config={LAYOUTS_DIR}/config.yaml")
    if plugin_config_map(spec):
        flags.append(f"--device-plugin-configs={PLUGIN_CONFIGS_DIR}")
    if spec.effective_otlp:
        flags += _otlp_arguments(spec.effective_otlp)
    return flags


def layout_config_map(spec: PolicySpec) -> str | None:
    """Return the ConfigMap that defines more values for a vendor's layout label, if the policy names one."""
    names = (settings.layout_config_map for settings in vendor_settings(spec).values())
    return next(filter(None, names), None)


def plugin_config_map(spec: PolicySpec) -> str | None:
    """Return the ConfigMap with the configs of a vendor's device plugin, if the policy names one."""
    names = (settings.plugin_config_map for settings in vendor_settings(spec).values())
    return next(filter(None, names), None)


def _otlp_arguments(otlp: Otlp) -> Iterator[str]:
    tls = otlp.transport.tls or Tls()
    yield f"--otlp-endpoint={otlp.transport.endpoint}"
    yield f"--otlp-protocol={otlp.protocol}"
    if tls.ca:
        yield f"--otlp-ca={otlp_files.CA_FILE}"
    if tls.client_cert_secret:
        yield f"--otlp-client-cert={otlp_files.CLIENT_CERT_FILE}"
        yield f"--otlp-client-key={otlp_files.CLIENT_KEY_FILE}"
    if tls.server_name:
        yield f"--otlp-server-name={tls.server_name}"
    for index, header in enumerate(otlp.transport.headers):
        yield f"--otlp-header={header.name}={otlp_files.header_file(index)}"
    if tls.insecure_skip_verify:
        yield "--otlp-insecure-skip-verify"
