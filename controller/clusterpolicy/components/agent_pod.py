"""The agent's pod, apart from where it runs."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from gpuyard.api.clusterpolicy.health import Health
from gpuyard.api.clusterpolicy.inventory import Inventory
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.health import XidClass
from gpuyard.api.json_types import Json
from gpuyard.api.kubelet.paths import DEVICE_PLUGIN_DIR
from gpuyard.controller.clusterpolicy.components import otlp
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

NAME = AGENT_NAME

_METADATA = "/metadata"
_LAYOUTS = "/etc/mig"
_LOG_LEVELS = ("warning", "info", "info", "debug", "debug")


def pod_spec(spec: PolicySpec, installation: Installation, more: Additions) -> Json:
    folder = PurePosixPath(installation.host_root, spec.inventory.metadata_file.path.lstrip("/")).parent
    metadata = {"name": "metadata", "hostPath": {"path": str(folder), "type": "DirectoryOrCreate"}}
    mps = {"path": str(PurePosixPath(installation.host_root, MPS_FOLDER[1:])), "type": "DirectoryOrCreate"}
    layouts = {"name": spec.nvidia.mig_config_map, "optional": True}
    return {
        **more.pod,
        "serviceAccountName": NAME,
        "priorityClassName": installation.priority_class,
        "imagePullSecrets": pull_secrets(spec, installation),
        "containers": [_container(spec, installation, more)],
        "volumes": [
            {"name": "host", "hostPath": {"path": installation.host_root, "type": "Directory"}},
            # With a wrong root it has to start all the same, to say which is the right one.
            {"name": "kubelet", "hostPath": {"path": installation.kubelet_root, "type": "DirectoryOrCreate"}},
            *(
                [{"name": "device-plugins", "hostPath": {"path": plugins, "type": "DirectoryOrCreate"}}]
                if (plugins := _separate_device_plugin_dir(installation))
                else []
            ),
            {"name": "cdi", "hostPath": {"path": installation.cdi_dir, "type": "DirectoryOrCreate"}},
            *([metadata] if spec.inventory.metadata_file.enabled else []),
            {"name": "sys", "hostPath": {"path": str(PurePosixPath(installation.host_root, "sys"))}},
            {"name": "device-nodes", "hostPath": {"path": str(PurePosixPath(installation.host_root, "dev"))}},
            {"name": "mps", "hostPath": mps},
            *([{"name": "mig", "configMap": layouts}] if spec.nvidia.mig_config_map else []),
            *_otlp_volumes(spec),
            *more.volumes,
        ],
    }


def arguments(spec: PolicySpec) -> list[str]:
    """Those that follow from the policy."""
    filters = spec.id_filters.items()
    lists: dict[str, Sequence[str]] = {
        "vendors": spec.vendors,
        "allow-ids": [f"{vendor}:{id_}" for vendor, ids in filters for id_ in ids.allow_ids],
        "deny-ids": [f"{vendor}:{id_}" for vendor, ids in filters for id_ in ids.deny_ids],
        "by-path": [f"{vendor}:{mode}" for vendor, mode in spec.by_path_modes.items()],
        "vendor-metrics": spec.with_vendor_metrics,
        "no-vendor-metrics": spec.without_vendor_metrics,
        **{f"{blame}-xids": list(map(str, getattr(spec.health.xids, blame))) for blame in XidClass},
    }
    return [
        f"--mode={spec.resource_registration}",
        *(f"--{flag}={','.join(sorted(items))}" for flag, items in lists.items() if items),
        *(["--monitoring-resources"] if spec.resource_monitoring else []),
        f"--log-level={_LOG_LEVELS[spec.agent_log_level]}",
        *_inventory_arguments(spec.inventory),
        f"--mig-strategy={spec.nvidia.mig_strategy}",
        *(["--mig-on-demand"] if spec.nvidia.mig_on_demand else []),
        *([f"--mig-config={_LAYOUTS}/config.yaml"] if spec.nvidia.mig_config_map else []),
        *(["--allow-mps"] if spec.nvidia.allow_mps else []),
        *(["--manage-binding"] if spec.dra.manage_binding else []),
        *_health_arguments(spec.health),
        *(otlp.arguments(spec.effective_otlp) if spec.effective_otlp else []),
    ]


def _separate_device_plugin_dir(installation: Installation) -> str | None:
    """It is None where the volume for the kubelet's root has that folder already."""
    folder = installation.device_plugin_dir or DEVICE_PLUGIN_DIR
    return None if PurePosixPath(folder).is_relative_to(installation.kubelet_root) else folder


def _health_arguments(health: Health) -> list[str]:
    return [
        f"--check-interval={health.check_interval_seconds}",
        f"--core-temperature-threshold={health.core_temperature_threshold}",
        f"--memory-temperature-threshold={health.memory_temperature_threshold}",
        *([f"--unknown-xids={health.xids.unknown}"] if health.xids.unknown else []),
        *([] if health.wait_for_fabric else ["--no-wait-for-fabric"]),
        *([] if health.device_taints else ["--no-device-taints"]),
    ]


def _otlp_volumes(spec: PolicySpec) -> list[Json]:
    """Optional, since a Secret that is missing must not keep pods from their GPUs."""
    return otlp_files.volumes(spec.effective_otlp.transport if spec.effective_otlp else None, optional=True)


def _inventory_arguments(inventory: Inventory) -> list[str]:
    annotation, file = inventory.pod_annotation, inventory.metadata_file
    tolerance = f"--pod-mapper-max-consecutive-failures={annotation.max_consecutive_failures}"
    return [
        f"--rescan-interval={inventory.rescan_interval_seconds}",
        tolerance if annotation.enabled else "--no-pod-annotation",
        *([f"--output-path={_METADATA}/{PurePosixPath(file.path).name}"] if file.enabled else []),
    ]


def _container(spec: PolicySpec, installation: Installation, more: Additions) -> Json:
    paths = {
        "host-root": "/host",
        "runtime-host-root": installation.host_root,
        "kubelet-root": installation.kubelet_root,
        "device-plugin-dir": installation.device_plugin_dir,
        "driver-root": installation.driver_root,
    }
    flags = [*arguments(spec), *(f"--{flag}={path}" for flag, path in paths.items() if path)]
    flags += ["--injected-driver"] if more.injects else []
    restarting = {
        "startupProbe": _probe("/healthz", periodSeconds=1, failureThreshold=120),
        "livenessProbe": _probe("/healthz"),
    }
    # With propagation, a driver container's late mount shows, and no pod's volume is kept busy.
    propagated = {"mountPropagation": "HostToContainer"}
    plugins = _separate_device_plugin_dir(installation)
    return {
        "name": "agent",
        "image": installation.image,
        "imagePullPolicy": installation.pull_policy,
        "args": ["agent", *map(escape_argument, flags)],
        "env": [
            _from_field("GPUYARD_NODE_NAME", "spec.nodeName"),
            _from_field("POD_NAME", "metadata.name"),
            {"name": "GPUYARD_OWN_POD", "value": f"{installation.namespace}/$(POD_NAME)"},
            *([_from_field("KUBELET_HOST", "status.hostIP")] if installation.pods_from_kubelet else []),
            *more.env,
        ],
        "ports": [{"name": METRICS_PORT_NAME, "containerPort": AGENT_PORT}],
        "readinessProbe": _probe("/readyz", periodSeconds=2),
        **(restarting if spec.dra.pod_health_check else {}),
        "resources": {**installation.resources, **more.resources},
        # Privileged to open the GPUs without claiming them.
        "securityContext": PRIVILEGED,
        "volumeMounts": [
            {"name": "host", "mountPath": "/host", "readOnly": True, **propagated},
            {"name": "kubelet", "mountPath": installation.kubelet_root, **propagated},
            *([{"name": "device-plugins", "mountPath": plugins}] if plugins else []),
            {"name": "cdi", "mountPath": "/var/run/cdi"},
            *([{"name": "metadata", "mountPath": _METADATA}] if spec.inventory.metadata_file.enabled else []),
            # Writable, for virtual functions and driver binding.
            {"name": "sys", "mountPath": "/host/sys"},
            # A pod with a user namespace needs its device nodes on the host, so the agent makes missing ones.
            {"name": "device-nodes", "mountPath": "/host/dev"},
            {"name": "mps", "mountPath": f"/host{MPS_FOLDER}"},
            *(
                [{"name": "mig", "mountPath": _LAYOUTS, "readOnly": True}]
                if spec.nvidia.mig_config_map
                else []
            ),
            *[otlp_files.MOUNT] * len(_otlp_volumes(spec)),
            *more.mounts,
        ],
    }


def _from_field(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _probe(path: str, **timing: int) -> Json:
    return {"httpGet": {"path": path, "port": METRICS_PORT_NAME}, "timeoutSeconds": 5, **timing}
