"""Builds the spec of the agent's pod, except for the fields that say where it runs."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.kubelet.paths import DEVICE_PLUGIN_DIR
from gpuyard.controller.clusterpolicy.components.agent_arguments import (
    LAYOUTS_DIR,
    METADATA_DIR,
    PLUGIN_CONFIGS_DIR,
    arguments,
    layout_config_map,
    plugin_config_map,
)
from gpuyard.controller.clusterpolicy.components.driver_injection import Additions
from gpuyard.controller.config import AGENT_NAME, Installation
from gpuyard.controller.workloads.pods import (
    AGENT_PORT,
    METRICS_PORT_NAME,
    PRIVILEGED,
    escape_argument,
    pull_secrets,
)
from gpuyard.domain import otlp_files
from gpuyard.domain.device_config import MPS_FOLDER
from gpuyard.vendors.running_operators import RunningOperators


def pod_spec(
    spec: PolicySpec,
    installation: Installation,
    injection: Additions,
    operators: RunningOperators | None = None,
) -> Json:
    volumes, mounts = zip(*_volumes_and_mounts(spec, installation), strict=True)
    container = _container(spec, installation, injection) | {"volumeMounts": [*mounts, *injection.mounts]}
    if operators:
        container["args"] = [*container["args"], *_operator_flags(operators)]
    return {
        **injection.pod,
        "serviceAccountName": AGENT_NAME,
        "priorityClassName": installation.priority_class,
        "imagePullSecrets": pull_secrets(spec, installation),
        "containers": [container],
        "volumes": [*volumes, *injection.volumes],
    }


def _container(spec: PolicySpec, installation: Installation, injection: Additions) -> Json:
    container = {
        "name": "agent",
        "image": installation.image,
        "imagePullPolicy": installation.pull_policy,
        "args": ["agent", *map(escape_argument, _flags(spec, installation, injection))],
        "env": [*_environment(installation), *injection.env],
        "ports": [{"name": METRICS_PORT_NAME, "containerPort": AGENT_PORT}],
        "readinessProbe": _probe("/readyz", periodSeconds=2),
        "resources": {**installation.resources, **injection.resources},
        # The agent is privileged so that it can open the GPUs without claiming them.
        "securityContext": PRIVILEGED,
    }
    if spec.dra.pod_health_check:
        container["startupProbe"] = _probe("/healthz", periodSeconds=1, failureThreshold=120)
        container["livenessProbe"] = _probe("/healthz")
    return container


def _flags(spec: PolicySpec, installation: Installation, injection: Additions) -> list[str]:
    paths = {
        "host-root": "/host",
        "runtime-host-root": installation.host_root,
        "kubelet-root": installation.kubelet_root,
        "device-plugin-dir": installation.device_plugin_dir,
        "driver-root": installation.driver_root,
    }
    flags = [*arguments(spec), *(f"--{flag}={path}" for flag, path in paths.items() if path)]
    if injection.injects:
        flags.append("--injected-driver")
    return flags


def _operator_flags(operators: RunningOperators) -> Iterator[str]:
    if operators.switches:
        yield f"--operator-switches={','.join(sorted(operators.switches))}"
    if operators.label_new_nodes:
        yield "--wait-for-operator"


def _environment(installation: Installation) -> Iterator[Json]:
    yield _from_field("GPUYARD_NODE_NAME", "spec.nodeName")
    yield _from_field("POD_NAME", "metadata.name")
    yield {"name": "GPUYARD_OWN_POD", "value": f"{installation.namespace}/$(POD_NAME)"}
    if installation.pods_from_kubelet:
        yield _from_field("KUBELET_HOST", "status.hostIP")


def _volumes_and_mounts(spec: PolicySpec, installation: Installation) -> Iterator[tuple[Json, Json]]:
    """Yield each of the pod's volumes, with the container's mount of it."""

    def on_host(path: str) -> str:
        return str(PurePosixPath(installation.host_root, path.lstrip("/")))

    # With propagation, a mount that a driver container makes later shows, and no pod's volume is kept busy.
    propagated = {"mountPropagation": "HostToContainer"}
    yield _host_path("host", installation.host_root, "/host", "Directory", readOnly=True, **propagated)
    # A missing directory is created, because an agent with a wrong root must start to name the right one.
    yield _host_path("kubelet", installation.kubelet_root, installation.kubelet_root, **propagated)
    plugin_dir = installation.device_plugin_dir or DEVICE_PLUGIN_DIR
    if not PurePosixPath(plugin_dir).is_relative_to(installation.kubelet_root):
        yield _host_path("device-plugins", plugin_dir, plugin_dir)
    yield _host_path("cdi", installation.cdi_dir, "/var/run/cdi")
    metadata_file = spec.inventory.metadata_file
    if metadata_file.enabled:
        yield _host_path("metadata", on_host(str(PurePosixPath(metadata_file.path).parent)), METADATA_DIR)
    # sysfs is writable, so that the agent can create virtual functions and bind drivers.
    yield _host_path("sys", on_host("/sys"), "/host/sys", None)
    # A pod with a user namespace needs its device nodes on the host, so the agent creates missing ones.
    yield _host_path("device-nodes", on_host("/dev"), "/host/dev", None)
    yield _host_path("mps", on_host(MPS_FOLDER), f"/host{MPS_FOLDER}")
    for name, config_map, folder in (
        ("mig", layout_config_map(spec), LAYOUTS_DIR),
        ("device-plugin-configs", plugin_config_map(spec), PLUGIN_CONFIGS_DIR),
    ):
        if config_map:
            volume = {"name": name, "configMap": {"name": config_map, "optional": True}}
            yield volume, {"name": name, "mountPath": folder, "readOnly": True}
    if spec.effective_otlp:
        # The volume is optional, because a missing Secret must not keep pods from getting their GPUs.
        for otlp_volume in otlp_files.volumes(spec.effective_otlp.transport, optional=True):
            yield otlp_volume, otlp_files.MOUNT


def _host_path(
    name: str,
    path: str,
    mount_path: str,
    path_type: str | None = "DirectoryOrCreate",
    **mount_options: object,
) -> tuple[Json, Json]:
    source = {"path": path, "type": path_type} if path_type else {"path": path}
    return {"name": name, "hostPath": source}, {"name": name, "mountPath": mount_path, **mount_options}


def _from_field(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _probe(path: str, **timing: int) -> Json:
    return {"httpGet": {"path": path, "port": METRICS_PORT_NAME}, "timeoutSeconds": 5, **timing}
