"""The kinds of which the controller makes objects."""

from typing import Any

from gpuyard.kube import kinds
from gpuyard.kube.kinds import Kind

NAMESPACED_KINDS: tuple[Kind[Any], ...] = (
    kinds.RESOURCE_CLAIM_TEMPLATE,
    kinds.CONFIG_MAP,
    kinds.DAEMON_SET,
    kinds.SERVICE,
    kinds.SERVICE_MONITOR,
    kinds.PROMETHEUS_RULE,
    kinds.KMM_MODULE,
)
"""The kinds whose objects go in the controller's own namespace."""

OPTIONAL_KINDS: tuple[Kind[Any], ...] = (
    kinds.SERVICE_MONITOR,
    kinds.PROMETHEUS_RULE,
    kinds.KMM_MODULE,
    kinds.NODE_FEATURE_RULE,
    kinds.RESOURCE_FLAVOR,
    kinds.CLUSTER_QUEUE,
    kinds.LOCAL_QUEUE,
)
"""The kinds that belong to other projects, whose CRDs may be absent."""

OTHER_PROJECTS_KINDS: tuple[Kind[Any], ...] = (*OPTIONAL_KINDS, kinds.GPU_OPERATOR_POLICY)
"""Those kinds, and the ones that the controller only reads."""

MANAGED_KINDS: tuple[Kind[Any], ...] = tuple(
    dict.fromkeys((*NAMESPACED_KINDS, kinds.DEVICE_CLASS, kinds.RUNTIME_CLASS, *OPTIONAL_KINDS))
)

SELECTED_BY_LABEL: tuple[Kind[Any], ...] = (kinds.CONFIG_MAP, kinds.LOCAL_QUEUE)
"""Other people's objects of these kinds may be large or numerous, so only those with our label are cached."""

IMMUTABLE_FIELDS: dict[Kind[Any], str] = {
    kinds.DAEMON_SET: "selector",
    kinds.SERVICE: "clusterIP",
    kinds.LOCAL_QUEUE: "clusterQueue",
}
"""To change this field of its spec, an object has to be deleted and created again."""
