"""What a Pod says of itself."""

from collections import Counter

from gpuyard.api.json_types import Json
from gpuyard.kube.quantities import parse_amount

RESTRICTED_SECURITY_CONTEXT = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
"""A container's security context that meets the strictest Pod Security level."""
UNFINISHED_PODS_SELECTOR = "status.phase!=Succeeded,status.phase!=Failed"
"""A field selector."""
FORCE, DELETE_EMPTY_DIR = "force", "deleteEmptyDir"
EVICTION_RISKS = {FORCE: "no controller would replace", DELETE_EMPTY_DIR: "would lose an emptyDir on disk"}
"""Each describes the pods that are evicted only with that setting."""


def extended_resources(spec: Json) -> dict[str, int]:
    """Init containers run one at a time before the others, unless they stay."""
    total, peak = Counter[str](), Counter[str]()
    for part in ("initContainers", "containers"):
        for container in spec.get(part, ()):
            limits = container.get("resources", {}).get("limits", {})
            own = Counter(
                {name: int(parse_amount(str(count))) for name, count in limits.items() if "/" in name}
            )
            peak |= total + own
            total += own if part == "containers" or container.get("restartPolicy") == "Always" else Counter()
    return dict(peak)


def namespaced_name(pod: Json) -> str:
    return "{namespace}/{name}".format(**pod["metadata"])


def controller_kinds(pod: Json) -> list[str]:
    """Their kinds."""
    return [own["kind"] for own in pod["metadata"].get("ownerReferences", ()) if own.get("controller")]


def missing_eviction_settings(pod: Json, *, force: bool, delete_empty_dir: bool) -> list[str]:
    """Returns the settings that are off, and that an eviction of the pod needs."""
    # Most GPU pods have an emptyDir in memory as /dev/shm, and that holds nothing that was meant to last.
    on_disk = any(
        "emptyDir" in volume and not volume["emptyDir"].get("medium")
        for volume in pod["spec"].get("volumes", ())
    )
    needed = {FORCE: not (force or controller_kinds(pod)), DELETE_EMPTY_DIR: on_disk and not delete_empty_dir}
    return [setting for setting, is_needed in needed.items() if is_needed]


def eviction_blocker(pod: Json, *, force: bool, delete_empty_dir: bool, section: str = "") -> str | None:
    """Returns why the pod must not be evicted. `section` is the path under which the settings are."""
    if "kubernetes.io/config.mirror" in pod["metadata"].get("annotations", {}):
        return "it is a static pod, which only its node's configuration removes"
    losses = {
        FORCE: f"{EVICTION_RISKS[FORCE]} it",
        DELETE_EMPTY_DIR: f"it {EVICTION_RISKS[DELETE_EMPTY_DIR]}",
    }
    prefix = f"{section}." if section else ""
    missing = missing_eviction_settings(pod, force=force, delete_empty_dir=delete_empty_dir)
    return "; ".join(f"{losses[setting]}, and {prefix}{setting} is off" for setting in missing) or None


def terminated_state(pod: Json) -> Json | None:
    """The terminated state of its first container."""
    return next(
        (own["state"].get("terminated") for own in pod.get("status", {}).get("containerStatuses", ())), None
    )


def affinity_for_node(node: str) -> Json:
    """An affinity, which unlike a node's name lets the scheduler allocate claims."""
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}


def describe_pod_problem(pod: Json) -> str | None:
    """Why it does not run, or how it ended badly."""
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting, ended = (container["state"].get(key, {}) for key in ("waiting", "terminated"))
        if waiting.get("reason") == "CrashLoopBackOff":
            ended = container.get("lastState", {}).get("terminated", {})
        if ended.get("exitCode"):
            said = " ".join(ended.get("message", "").split())[-300:]
            return f"{container['name']} exited with {ended['exitCode']}" + f": {said}" * bool(said)
        if waiting.get("reason") not in (None, "PodInitializing", "ContainerCreating"):
            return f"{container['name']}: {waiting['reason']}: {waiting.get('message', ''):.300}".rstrip(": ")
    unplaced = (
        c.get("message")
        for c in status.get("conditions", ())
        if (c["type"], c["status"]) == ("PodScheduled", "False")
    )
    return next(unplaced, None) or status.get("message") or None
