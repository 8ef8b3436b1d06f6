"""Answers questions about a Pod, and has the parts of a pod spec that several of our pods share."""

from collections import Counter

from gpuyard.api.json_types import Json
from gpuyard.kube.objects import Container, ContainerStateTerminated, KubeObject, Pod, PodSpec
from gpuyard.kube.quantities import parse_amount

RESTRICTED_SECURITY_CONTEXT = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
"""This security context makes a container meet the strictest Pod Security level."""
UNFINISHED_PODS_SELECTOR = "status.phase!=Succeeded,status.phase!=Failed"
"""This field selector leaves out pods that have ended."""
FORCE = "force"
DELETE_EMPTY_DIR = "deleteEmptyDir"
EVICTION_RISKS = {FORCE: "no controller would replace", DELETE_EMPTY_DIR: "would lose an emptyDir on disk"}
"""Each phrase describes the pods that are evicted only with that setting."""

_MAX_QUOTED_CHARACTERS = 300


def unfinished_pods_selector(node: str) -> str:
    """Return the field selector for the pods of one node that have not ended."""
    return f"spec.nodeName={node},{UNFINISHED_PODS_SELECTOR}"


def extended_resources(spec: PodSpec) -> dict[str, int]:
    """Return how much of each extended resource the pod needs at its peak, as the scheduler counts it."""
    running = Counter[str]()
    peak = Counter[str]()
    # Init containers run one at a time, beside the sidecars that have started before them.
    for container in spec.get("initContainers", ()):
        limits = _extended_limits(container)
        peak |= running + limits
        if container.get("restartPolicy") == "Always":
            running += limits
    for container in spec.get("containers", ()):
        running += _extended_limits(container)
    return dict(peak | running)


def _extended_limits(container: Container) -> Counter[str]:
    limits = container.get("resources", {}).get("limits", {})
    return Counter({name: int(parse_amount(str(count))) for name, count in limits.items() if "/" in name})


def namespaced_name(item: KubeObject) -> str:
    return f"{item['metadata']['namespace']}/{item['metadata']['name']}"


def controller_kinds(pod: Pod) -> list[str]:
    """Return the kinds of the objects that control the pod, such as ReplicaSet."""
    return [owner["kind"] for owner in pod["metadata"].get("ownerReferences", ()) if owner.get("controller")]


def missing_eviction_settings(pod: Pod, *, force: bool, delete_empty_dir: bool) -> list[str]:
    """Return the settings that are off, and that an eviction of the pod needs."""
    # Most GPU pods have an emptyDir in memory as /dev/shm, and that holds nothing that was meant to last.
    on_disk = any(
        "emptyDir" in volume and not volume["emptyDir"].get("medium")
        for volume in pod["spec"].get("volumes", ())
    )
    needed = {FORCE: not (force or controller_kinds(pod)), DELETE_EMPTY_DIR: on_disk and not delete_empty_dir}
    return [setting for setting, is_needed in needed.items() if is_needed]


def eviction_blocker(pod: Pod, *, force: bool, delete_empty_dir: bool, section: str = "") -> str | None:
    """Return why the pod must not be evicted. `section` is the path under which the settings are."""
    if "kubernetes.io/config.mirror" in pod["metadata"].get("annotations", {}):
        return "it is a static pod, which only its node's configuration removes"
    losses = {
        FORCE: f"{EVICTION_RISKS[FORCE]} it",
        DELETE_EMPTY_DIR: f"it {EVICTION_RISKS[DELETE_EMPTY_DIR]}",
    }
    prefix = f"{section}." if section else ""
    missing = missing_eviction_settings(pod, force=force, delete_empty_dir=delete_empty_dir)
    return "; ".join(f"{losses[setting]}, and {prefix}{setting} is off" for setting in missing) or None


def terminated_state(pod: Pod) -> ContainerStateTerminated | None:
    """Return how the pod's first container ended, if it has."""
    containers = pod.get("status", {}).get("containerStatuses")
    return containers[0]["state"].get("terminated") if containers else None


def affinity_for_node(node: str) -> Json:
    """Return an affinity for one node. `nodeName` would bypass the scheduler, which allocates the claims."""
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}


def describe_pod_problem(pod: Pod) -> str | None:
    """Return why the pod is not running, or how it failed."""
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container["state"].get("waiting", {})
        terminated = container["state"].get("terminated", {})
        if waiting.get("reason") == "CrashLoopBackOff":
            terminated = container.get("lastState", {}).get("terminated", {})
        if terminated.get("exitCode"):
            problem = f"{container['name']} exited with {terminated['exitCode']}"
            last_output = " ".join(terminated.get("message", "").split())[-_MAX_QUOTED_CHARACTERS:]
            return f"{problem}: {last_output}" if last_output else problem
        if waiting.get("reason") not in (None, "PodInitializing", "ContainerCreating"):
            message = waiting.get("message", "")[:_MAX_QUOTED_CHARACTERS]
            return f"{container['name']}: {waiting['reason']}: {message}".rstrip(": ")
    for condition in status.get("conditions", ()):
        if (
            condition["type"] == "PodScheduled"
            and condition["status"] == "False"
            and condition.get("message")
        ):
            return condition["message"]
    return status.get("message") or None
