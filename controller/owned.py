"""The kinds that are ours, and those of which a policy makes objects."""

from gpuyard.kube import kinds

OURS = (
    kinds.POLICY,
    kinds.PHYSICAL_GPU,
    kinds.CORDON,
    kinds.LAYOUT,
    kinds.GPU_CLASS,
    kinds.DRIVER,
    kinds.FIRMWARE,
    kinds.RECOVERY,
)
IN_OWN_NAMESPACE = (
    kinds.CLAIM_TEMPLATE,
    kinds.CONFIG_MAP,
    kinds.DAEMON_SET,
    kinds.SERVICE,
    kinds.SERVICE_MONITOR,
    kinds.ALERT_RULE,
    kinds.MODULE,
)
OF_PEERS = (
    *(kinds.SERVICE_MONITOR, kinds.ALERT_RULE, kinds.MODULE),
    *(kinds.FEATURE_RULE, kinds.FLAVOR, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE),
)
"""Their CRDs may be absent."""
MADE = tuple(dict.fromkeys((*IN_OWN_NAMESPACE, kinds.DEVICE_CLASS, kinds.RUNTIME_CLASS, *OF_PEERS)))

IMMUTABLE = {kinds.DAEMON_SET: "selector", kinds.SERVICE: "clusterIP", kinds.LOCAL_QUEUE: "clusterQueue"}
"""To change this field of the spec, an object is made anew."""
