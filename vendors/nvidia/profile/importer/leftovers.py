"""Lists the GPU Operator's settings that are in use, and that the conversion had no place for."""

from fnmatch import fnmatchcase
from typing import Any

from gpuyard.vendors.importing.conversion import Conversion
from gpuyard.vendors.importing.settings import Settings, scalar_text
from gpuyard.vendors.nvidia.profile.importer.defaults import DEFAULTS
from gpuyard.vendors.nvidia.profile.upstream import LAYOUT_LABEL

NO_VGPU = "gpuyard has no vGPU"
NO_COMPUTE_DOMAINS = "gpuyard has no compute domains for NVLink between nodes"

_NO_SANDBOXES = "gpuyard passes a GPU to a VM only through a DRA claim, with dra.manageBinding"
_NFD = "gpuyard neither needs nor installs Node Feature Discovery, which goes with the operator's release"
_REPLACED = "the agent does this component's work, so there is no such container"
_CDI = "containers get only the GPUs that they ask for, through CDI, and none through NVIDIA_VISIBLE_DEVICES"

_REPLACED_COMPONENTS = ("devicePlugin", "gfd", "migManager", "dcgmExporter", "toolkit")
"""These are on by default, and gpuyard does their work."""
_LACKING = {
    "gds": "gpuyard has no GPUDirect Storage",
    "gdrcopy": "gpuyard has no GDRCopy",
    "driver.gds": "gpuyard has no GPUDirect Storage",
    "driver.gdrcopy": "gpuyard has no GDRCopy",
    "dcgm": "gpuyard runs no DCGM host engine, because the agent reads NVML",
    "nodeStatusExporter": "gpuyard has no gpu_operator_node_* metrics; it has its own for validation",
    "psp": "Kubernetes no longer has PodSecurityPolicies",
    "nfd": _NFD,
    "sandboxWorkloads": _NO_SANDBOXES,
}
_SANDBOX_COMPONENTS = {
    "vgpuManager": NO_VGPU,
    "vgpuDeviceManager": NO_VGPU,
    "vfioManager": _NO_SANDBOXES,
    "sandboxDevicePlugin": _NO_SANDBOXES,
    "kataSandboxDevicePlugin": _NO_SANDBOXES,
    "kataManager": "gpuyard does not set up Kata Containers",
    "ccManager": "gpuyard does not switch confidential computing on or off",
}
_CONTAINER_KEYS = [
    "repository",
    "image",
    "version",
    "imagePullPolicy",
    "imagePullSecrets",
    "args",
    "env",
    "resources",
    "hostNetwork",
    "hostPID",
    "securityContext",
    "podSecurityContext",
    "tolerations",
    "nodeSelector",
    "affinity",
    "annotations",
    "labels",
]

# Each key has patterns for the start of a path. The first that matches gives the reason.
_REASONS = {
    "driver.env": "the value may be a secret; if it is none, add it to the GPUDriver's env",
    "driver.secretEnv": "a GPUDriver takes no variables from a Secret",
    "driver.licensingConfig driver.virtualTopology*": NO_VGPU,
    "driver.manager": "gpuyard evicts pods by the GPUDriver's upgradePolicy, and runs no driver manager",
    "driver.nodeAffinity driver.affinity": "a GPUDriver selects its nodes only by nodeSelector",
    "driver.*Probe": "a GPUDriver has only upgradePolicy.timeoutSeconds for how long a driver may take",
    "driver.priorityClassName " + " ".join(f"driver.{key}" for key in _CONTAINER_KEYS): (
        "a GPUDriver's pod cannot be changed in this way"
    ),
    "driver.repoConfig.destinationDir": "the node's OS decides where a GPUDriver puts these files",
    "*.use_ocp_driver_toolkit": "a GPUDriver does not build with OpenShift's Driver Toolkit",
    "toolkit.env.*AS_DEFAULT toolkit.env.ACCEPT_NVIDIA_* devicePlugin.env.DEVICE_*_STRATEGY": _CDI,
    "toolkit.env.*_CONFIG toolkit.env.*_SOCKET": (
        "no container runtime is changed; if you set runtime.configure, give this in runtime.containerd"
    ),
    "toolkit.env toolkit.installDir operator.defaultRuntime": (
        "gpuyard needs no toolkit, and changes a container runtime only if you set runtime.configure"
    ),
    "cdi.enabled cdi.default cdi.nriPluginEnabled": _CDI,
    "migManager.config.default": f"a node without the label {LAYOUT_LABEL} keeps its partitions",
    "migManager.gpuClientsConfig": "gpuyard stops no service on the host for a change of partitions",
    "migManager.env.WITH_REBOOT": "gpuyard resets the GPU instead of rebooting; see nvidia.resetForMigMode",
    "devicePlugin.mps": "gpuyard runs MPS only for ResourceClaims, with nvidia.allowMPS",
    "dcgmExporter.serviceMonitor operator.metrics": "gpuyard's monitors take only labels and an interval",
    "dcgmExporter.service": "gpuyard's metrics are behind headless Services of its own",
    "dcgmExporter.enablePod* dcgmExporter.podLabel* dcgmExporter.hpcJobMapping": (
        "the agent's metrics name only the pod, its namespace and its container"
    ),
    "validator operator.validator": "gpuyard validates nodes in its own way, if you set validation.enabled",
    "daemonsets": "the agent's DaemonSet cannot be changed in this way",
    "draDriver.featureGates": "the agent has no feature gates, and no Fabric Manager partitions",
    "hostPaths.rootFS": "the agent takes / as the root of the node",
    "node-feature-discovery nfd": _NFD,
    "extraObjects": "gpuyard's chart creates no further objects, and these go with the operator's release",
    " ".join(
        f"{name}.{key}" for name in (*_REPLACED_COMPONENTS, "draDriver") for key in _CONTAINER_KEYS
    ): _REPLACED,
    "draDriver.gpus": _REPLACED,
    "operator.logging operator.initContainer operator.*CRD nameOverride fullnameOverride "
    + " ".join(f"operator.{key}" for key in _CONTAINER_KEYS): "this concerns only the operator's own pod",
}
_UNKNOWN = "import does not know this setting"


def report(settings: Settings, conversion: Conversion) -> None:
    """Call this last, when all settings that have an equivalent have been read."""
    _report_components(settings)
    for keys, setting in settings.unread():
        path = ".".join(keys)
        if not is_default(path, setting.value):
            conversion.omit(setting.document, setting.path, _reason(path))


def is_default(path: str, value: Any) -> bool:
    """Return whether a current or an earlier release of the operator has this value by default."""
    for pattern, defaults in DEFAULTS.items():
        if fnmatchcase(path, pattern) and (not defaults or _comparable(value) in map(_comparable, defaults)):
            return True
    return False


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(inner) for key, inner in value.items()}
    return list(map(_comparable, value)) if isinstance(value, list) else scalar_text(value)


def _report_components(settings: Settings) -> None:
    """A component that is off has no setting in use, and one that gpuyard lacks needs only one line."""
    for name in _REPLACED_COMPONENTS:
        if not settings.flag(f"{name}.enabled", default=True):
            settings.skip(name)
    has_sandboxes = settings.flag("sandboxWorkloads.enabled")
    if not settings.flag("nfd.enabled"):
        settings.skip("node-feature-discovery")
    # gpuyard's chart labels its namespace for Pod Security by default.
    settings.skip("psa.enabled")
    for name, reason in (_LACKING | _SANDBOX_COMPONENTS).items():
        if settings.flag(f"{name}.enabled") and (has_sandboxes or name in _LACKING):
            settings.omit(f"{name}.enabled", reason)
        settings.skip(name)


def _reason(path: str) -> str:
    for patterns, reason in _REASONS.items():
        if any(fnmatchcase(f"{path}.", f"{pattern}.*") for pattern in patterns.split()):
            return reason
    return _UNKNOWN
