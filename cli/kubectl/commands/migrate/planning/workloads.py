"""Groups the cluster's pods and pod templates into workloads: the things that someone would have to edit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.cli.kubectl.commands.migrate.planning.pod_needs import NeedsReader, PodNeeds
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import GPU_OPERATOR_POLICY, Kind, is_terminating
from gpuyard.kube.objects import DaemonSet, GenericObject, KubeObject, Pod
from gpuyard.vendors.other_stacks import recognize_daemon_set, recognize_pod

WORKLOAD_KINDS = (
    Kind[GenericObject]("apps/v1", "Deployment", "deployments"),
    Kind[GenericObject]("apps/v1", "StatefulSet", "statefulsets"),
    Kind[GenericObject]("apps/v1", "DaemonSet", "daemonsets"),
    Kind[GenericObject]("apps/v1", "ReplicaSet", "replicasets"),
    Kind[GenericObject]("batch/v1", "Job", "jobs"),
    Kind[GenericObject]("batch/v1", "CronJob", "cronjobs"),
)

_Key = tuple[str, str, str]
"""An object's namespace, kind and name."""


@dataclass(eq=False)
class PodGroup:
    """Those pods of a workload that need the same things."""

    needs: PodNeeds
    nodes: list[str] = field(default_factory=list)
    """The node of each pod that has one."""
    unplaced: int = 0
    """How many pods are wanted now and have no node, whether or not they have been created."""
    dormant: int = 0
    """How many pods the workload will start at once, if it has and wants none now."""
    scheduler_message: str = ""
    """Why the scheduler has refused one of the pods."""


@dataclass(frozen=True)
class Workload:
    namespace: str
    manifest: str
    """The kind and the name, such as `Deployment/transcribe`."""
    groups: Sequence[PodGroup]
    """Pods may differ from their template, during a rollout or because admission has changed them."""


def find_workloads(
    objects: Mapping[str, Sequence[GenericObject]],
    pods: Sequence[Pod],
    reader: NeedsReader,
) -> Iterator[Workload]:
    """`objects` has the items of each of `WORKLOAD_KINDS`, by the kind's name."""
    by_key = {_key(kind, item): item for kind, items in objects.items() for item in items}
    pods_by_workload: dict[_Key, list[Pod]] = defaultdict(list)
    for pod in pods:
        owner = _controller(pod)
        # A static pod is controlled by its Node, which is not a manifest.
        key = _root(owner, by_key) if owner and owner[1] != "Node" else _key("Pod", pod)
        pods_by_workload[key].append(pod)

    superseded = _superseded_replica_sets(objects.get("ReplicaSet", ()))
    for key, item in by_key.items():
        namespace, kind, name = key
        has_ended = kind == "Job" and any(is_condition_true(item, end) for end in ("Complete", "Failed"))
        if _root(key, by_key) != key or has_ended or key in superseded:
            continue
        own_pods = pods_by_workload.pop(key, [])
        spec = item["spec"]["jobTemplate"]["spec"] if kind == "CronJob" else item["spec"]
        if not _is_part_of_a_stack(kind, item):
            template = PodGroup(reader.read(namespace, spec["template"]["spec"], pinned=True))
            wanted, at_once = _pod_counts(kind, spec, item.get("status", {}))
            template.unplaced = max(wanted - sum(not is_terminating(pod) for pod in own_pods), 0)
            template.dormant = 0 if own_pods or wanted else at_once
            yield Workload(namespace, f"{kind}/{name}", _groups(own_pods, reader, template, kind))

    for (namespace, kind, name), own_pods in pods_by_workload.items():
        if not _is_part_of_a_stack("Pod", own_pods[0]):
            yield Workload(namespace, f"{kind}/{name}", _groups(own_pods, reader, None, kind))


def _is_part_of_a_stack(kind: str, item: KubeObject) -> bool:
    """The other stack's pods are meant to go, and gpuyard's follow the nodes' modes."""
    metadata = item["metadata"]
    owners = ((owner["apiVersion"], owner["kind"]) for owner in metadata.get("ownerReferences", ()))
    return bool(
        MANAGED_BY.items() <= metadata.get("labels", {}).items()
        or (GPU_OPERATOR_POLICY.api_version, GPU_OPERATOR_POLICY.name) in owners
        or (kind == "DaemonSet" and recognize_daemon_set(cast(DaemonSet, item)))
        or (kind == "Pod" and recognize_pod(cast(Pod, item)))
    )


def _groups(pods: Sequence[Pod], reader: NeedsReader, template: PodGroup | None, kind: str) -> list[PodGroup]:
    groups = {template.needs: template} if template else {}
    for pod in pods:
        if template and kind == "DaemonSet":
            group = template  # Its controller has replaced each pod's affinity with one for a single node.
        else:
            needs = reader.read(pod["metadata"]["namespace"], pod["spec"], pinned=False)
            group = groups.setdefault(needs, PodGroup(needs))
        if node := pod["spec"].get("nodeName"):
            group.nodes.append(node)
        elif not is_terminating(pod):
            group.unplaced += 1
            scheduled = conditions_by_type(pod).get("PodScheduled", {})
            if scheduled.get("reason") == "Unschedulable":
                group.scheduler_message = scheduled.get("message", "")
    return list(groups.values())


def _pod_counts(kind: str, spec: Json, status: Json) -> tuple[int, int]:
    """Return how many pods the workload wants now, and how many it starts at once after having had none."""
    if kind in ("Job", "CronJob"):
        at_once = spec.get("parallelism", 1)
        if "completions" in spec:
            at_once = min(at_once, spec["completions"] - status.get("succeeded", 0))
        elif status.get("succeeded"):
            at_once = 0  # Such a Job starts no more pods once one has succeeded.
        return 0 if kind == "CronJob" or spec.get("suspend") else at_once, max(at_once, 1)
    return 0 if kind == "DaemonSet" else spec.get("replicas", 1), 1


def _superseded_replica_sets(replica_sets: Sequence[GenericObject]) -> set[_Key]:
    """Return the empty earlier revisions that any controller, such as Argo Rollouts, keeps for a rollback."""
    by_owner: dict[_Key, list[GenericObject]] = defaultdict(list)
    for item in sorted(replica_sets, key=lambda item: item["metadata"]["creationTimestamp"]):
        if owner := _controller(item):
            by_owner[owner].append(item)
    return {
        _key("ReplicaSet", item)
        for items in by_owner.values()
        for item in items[:-1]
        if not item["spec"].get("replicas")
    }


def _root(key: _Key, by_key: Mapping[_Key, GenericObject]) -> _Key:
    """Return the Deployment of a ReplicaSet, the CronJob of a Job, and any other object itself."""
    owner = _controller(by_key[key]) if key in by_key else None
    if owner and owner in by_key and (owner[1], key[1]) in (("Deployment", "ReplicaSet"), ("CronJob", "Job")):
        return owner
    return key


def _controller(item: KubeObject) -> _Key | None:
    metadata = item["metadata"]
    for owner in metadata.get("ownerReferences", ()):
        if owner.get("controller"):
            return metadata["namespace"], owner["kind"], owner["name"]
    return None


def _key(kind: str, item: KubeObject) -> _Key:
    return item["metadata"]["namespace"], kind, item["metadata"]["name"]
