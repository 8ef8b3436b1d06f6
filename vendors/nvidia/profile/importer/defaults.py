"""The default values of those of the GPU Operator's settings that gpuyard has no use for.

A setting that has such a value was not chosen by anyone, so it is not worth a line in the report.
"""

from collections.abc import Mapping, Sequence

_GPU = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
_ROLES = ("node-role.kubernetes.io/master", "node-role.kubernetes.io/control-plane")
_CONTROL_PLANE = [{"key": role, "operator": "Equal", "value": "", "effect": "NoSchedule"} for role in _ROLES]
_PREFERENCES = [
    {"weight": 1, "preference": {"matchExpressions": [{"key": role, "operator": "In", "values": [""]}]}}
    for role in _ROLES
]
_ANY = ()
_NFD = "node-feature-discovery"


def _either_or_both(pair: Sequence[object]) -> list[list[object]]:
    """Kubernetes renamed the control plane's role, and the chart had both names for a while."""
    return [[pair[0]], [pair[1]], list(pair)]


DEFAULTS: Mapping[str, Sequence[object]] = {
    "*.repository": ("nvcr.io/nvidia", "nvcr.io/nvidia/k8s", "nvcr.io/nvidia/cloud-native", "nvidia"),
    "*.image": [
        "container-toolkit",
        "cuda",
        "dcgm-exporter",
        "dra-driver-nvidia-gpu",
        "gpu-feature-discovery",
        "gpu-operator",
        "gpu-operator-validator",
        "k8s-device-plugin",
        "k8s-driver-manager",
        "k8s-mig-manager",
    ],
    "toolkit.version": ("v1.20.0",),
    "devicePlugin.version": ("v0.20.0",),
    "gfd.version": ("v0.20.0",),
    "migManager.version": ("v0.15.0",),
    "dcgmExporter.version": ("4.6.0-4.8.3-distroless",),
    "driver.manager.version": ("v0.12.0",),
    "*.imagePullPolicy": ("IfNotPresent",),
    "draDriver.version": ("v0.5.0",),
    "*.hostNetwork": (False,),
    "*.priorityClassName": ("system-node-critical",),
    "*.securityContext.privileged": (True,),
    "*.securityContext.seLinuxOptions.level": ("s0",),
    "*.tolerations": ([_GPU],),
    "*.use_ocp_driver_toolkit": (False,),
    "*.env.WITH_WORKLOAD": (False,),
    "cdi.enabled": (True,),
    "cdi.default": (False,),
    "cdi.nriPluginEnabled": (False,),
    "hostPaths.rootFS": ("/",),
    "hostPaths.driverInstallDir": ("/run/nvidia/driver",),
    "hostPaths.kubeletRootDir": ("/var/lib/kubelet",),
    "daemonsets.updateStrategy": ("RollingUpdate",),
    "daemonsets.rollingUpdate.maxUnavailable": (1,),
    # The chart puts these labels into the ClusterPolicy by itself.
    "daemonsets.labels.app.kubernetes.io/managed-by": ("gpu-operator",),
    "daemonsets.labels.helm.sh/chart": _ANY,
    "operator.nodeSelector": ({"kubernetes.io/os": "linux"},),
    "operator.tolerations": _either_or_both(_CONTROL_PLANE),
    "operator.affinity": [
        {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}}
        for preferences in _either_or_both(_PREFERENCES)
    ],
    "operator.annotations.openshift.io/scc": ("restricted-readonly",),
    "operator.cleanupCRD": (False,),
    "operator.upgradeCRD": (True, False),
    "operator.defaultRuntime": ("docker",),
    "operator.logging.level": ("info",),
    "operator.logging.timeEncoding": ("epoch",),
    "operator.logging.develMode": (False,),
    "operator.resources.limits.cpu": ("500m",),
    "operator.resources.limits.memory": ("350Mi",),
    "operator.resources.requests.cpu": ("200m",),
    "operator.resources.requests.memory": ("100Mi",),
    "driver.startupProbe.initialDelaySeconds": (60,),
    "driver.startupProbe.periodSeconds": (10,),
    "driver.startupProbe.timeoutSeconds": (60,),
    "driver.startupProbe.failureThreshold": (120,),
    # This has no effect without a licence, which is reported by itself.
    "driver.licensingConfig.nlsEnabled": (True, False),
    "driver.manager.env.ENABLE_GPU_POD_EVICTION": (True,),
    "driver.manager.env.ENABLE_AUTO_DRAIN": (False,),
    "driver.manager.env.DRAIN_USE_FORCE": (False,),
    "driver.manager.env.DRAIN_TIMEOUT_SECONDS": ("0s",),
    "driver.manager.env.DRAIN_DELETE_EMPTYDIR_DATA": (False,),
    "toolkit.installDir": ("/usr/local/nvidia",),
    "devicePlugin.mps.root": ("/run/nvidia/mps",),
    "devicePlugin.env.PASS_DEVICE_SPECS": (True,),
    "*.env.*FAIL_ON_INIT_ERROR": (True,),
    "devicePlugin.env.DEVICE_LIST_STRATEGY": ("envvar",),
    "devicePlugin.env.DEVICE_ID_STRATEGY": ("uuid",),
    "devicePlugin.env.NVIDIA_VISIBLE_DEVICES": ("all",),
    "devicePlugin.env.NVIDIA_DRIVER_CAPABILITIES": ("all",),
    "gfd.env.GFD_SLEEP_INTERVAL": ("60s",),
    "migManager.config.default": ("all-disabled",),
    "migManager.env.WITH_REBOOT": (False,),
    "dcgmExporter.hostPID": (False,),
    "dcgmExporter.enablePod*": (False,),
    "dcgmExporter.hpcJobMapping.enabled": (False,),
    "dcgmExporter.service.type": ("ClusterIP",),
    "dcgmExporter.service.internalTrafficPolicy": ("Cluster",),
    "dcgmExporter.serviceMonitor.scrapeTimeout": ("10s",),
    # gpuyard's ServiceMonitors always honour labels, so true needs no line either.
    "dcgmExporter.serviceMonitor.honorLabels": (False, True),
    "dcgmExporter.env.DCGM_EXPORTER_LISTEN": (":9400",),
    "dcgmExporter.env.DCGM_EXPORTER_KUBERNETES": (True,),
    "dcgmExporter.env.DCGM_EXPORTER_COLLECTORS": ("/etc/dcgm-exporter/dcp-metrics-included.csv",),
    "draDriver.featureGates.*": (False,),
    f"{_NFD}.gc.enable": (True,),
    f"{_NFD}.gc.replicaCount": (1,),
    f"{_NFD}.enableNodeFeatureApi": (True,),
    f"{_NFD}.*.serviceAccount.name": (_NFD,),
    f"{_NFD}.*.serviceAccount.create": (True, False),
    f"{_NFD}.worker.tolerations": [[*roles, _GPU] for roles in _either_or_both(_CONTROL_PLANE)],
    f"{_NFD}.worker.config.sources.pci.deviceClassWhitelist": (["02", "0200", "0207", "0300", "0302"],),
    f"{_NFD}.worker.config.sources.pci.deviceLabelFields": (["vendor"],),
    f"{_NFD}.master*.extraLabelNs": (["nvidia.com"],),
}
"""The defaults by a pattern for the setting's path, in the operator's release 26.7 and in earlier ones."""
