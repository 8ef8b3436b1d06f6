"""The kinds that are ours, and those of which a policy makes objects."""

from gpuyard.kube import kinds

CUSTOM_RESOURCE_KINDS = (
    kinds.CLUSTER_POLICY,
    kinds.PHYSICAL_GPU,
    kinds.GPU_CORDON,
    kinds.GPU_PARTITION_LAYOUT,
    kinds.GPU_CLASS,
    kinds.GPU_DRIVER,
    kinds.GPU_FIRMWARE_UPDATE,
    kinds.GPU_RECOVERY_PLAN,
)
NAMESPACED_KINDS = (
    kinds.RESOURCE_CLAIM_TEMPLATE,
    kinds.CONFIG_MAP,
    kinds.DAEMON_SET,
    kinds.SERVICE,
    kinds.SERVICE_MONITOR,
    kinds.PROMETHEUS_RULE,
    kinds.KMM_MODULE,
)
OPTIONAL_KINDS = (
    *(kinds.SERVICE_MONITOR, kinds.PROMETHEUS_RULE, kinds.KMM_MODULE),
    *(kinds.NODE_FEATURE_RULE, kinds.RESOURCE_FLAVOR, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE),
)
"""Their CRDs may be absent."""
MANAGED_KINDS = tuple(
    dict.fromkeys((*NAMESPACED_KINDS, kinds.DEVICE_CLASS, kinds.RUNTIME_CLASS, *OPTIONAL_KINDS))
)

IMMUTABLE_FIELDS = {
    kinds.DAEMON_SET: "selector",
    kinds.SERVICE: "clusterIP",
    kinds.LOCAL_QUEUE: "clusterQueue",
}
"""To change this field of the spec, an object is made anew."""
