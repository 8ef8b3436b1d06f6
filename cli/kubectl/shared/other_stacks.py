"""Finds the DaemonSets and pods of the other GPU stacks."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.kinds import DAEMON_SET, POD
from gpuyard.kube.objects import DaemonSet, Pod
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, namespaced_name, unfinished_pods_selector
from gpuyard.vendors.other_stacks import (
    RecognizedComponent,
    recognize_daemon_set,
    recognize_pod,
    stack_components,
)

# The API server names a DaemonSet's pod with at most this much of `NAME-`, and five random characters.
_MAX_NAME_PREFIX = 58
_RANDOM_CHARACTERS = 5


@dataclass(frozen=True)
class StackDaemonSet:
    recognized: RecognizedComponent
    item: DaemonSet


@dataclass(frozen=True)
class StackPod:
    recognized: RecognizedComponent
    name: str
    """The pod's `namespace/name`."""
    node: str
    daemon_set: str | None
    """The `namespace/name` of its DaemonSet, or None if it has none."""


async def list_stack_daemon_sets(client: Client) -> list[StackDaemonSet]:
    items = await client.list_or_none(DAEMON_SET.path()) or ()
    return [StackDaemonSet(recognized, item) for item in items if (recognized := recognize_daemon_set(item))]


async def stack_pods_on_node(client: Client, node: str) -> list[StackPod]:
    """Return the other stacks' pods on one node, with one request. A pod counts until it has ended."""
    query = {"fieldSelector": unfinished_pods_selector(node)}
    return _recognized_pods(await client.list_or_none(POD.path(), query) or ())


async def stack_pods_by_node(
    client: Client, daemon_sets: Sequence[StackDaemonSet]
) -> dict[str, list[StackPod]]:
    """Return the pods of these DaemonSets, and those that an operator's deleted DaemonSets have left."""
    listings = [_daemon_set_pods(client, daemon_set) for daemon_set in daemon_sets]
    by_node = defaultdict(list)
    for pods in await asyncio.gather(*listings, _orphaned_pods(client, daemon_sets)):
        for pod in pods:
            by_node[pod.node].append(pod)
    return dict(by_node)


async def _daemon_set_pods(client: Client, daemon_set: StackDaemonSet) -> list[StackPod]:
    """Read one table row for each pod, which is a small fraction of the pod itself."""
    metadata = daemon_set.item["metadata"]
    query = {
        "labelSelector": label_selector(_pod_labels(daemon_set)),
        "fieldSelector": f"spec.nodeName!=,{UNFINISHED_PODS_SELECTOR}",
    }
    rows: list[Json] = await client.list_table(POD.path(metadata["namespace"]), query) or []
    # The DaemonSets of NVIDIA's device plugin chart share one selector, so only their names tell pods apart.
    prefix = f"{metadata['name']}-"[:_MAX_NAME_PREFIX]
    owner = namespaced_name(daemon_set.item)
    return [
        StackPod(daemon_set.recognized, f"{metadata['namespace']}/{row['Name']}", row["Node"], owner)
        for row in rows
        if row["Name"][:-_RANDOM_CHARACTERS] == prefix
    ]


async def _orphaned_pods(client: Client, daemon_sets: Sequence[StackDaemonSet]) -> list[StackPod]:
    """Find what `kubectl delete --cascade=orphan` has left running, or what is still ending."""
    apps = {component.app for _, component in stack_components() if component.app}
    apps.difference_update(_pod_labels(daemon_set).get("app") for daemon_set in daemon_sets)
    if not apps:
        return []
    query = {
        "labelSelector": f"app in ({','.join(sorted(apps))})",
        "fieldSelector": f"spec.nodeName!=,{UNFINISHED_PODS_SELECTOR}",
    }
    listed = {namespaced_name(daemon_set.item) for daemon_set in daemon_sets}
    pods = _recognized_pods(await client.list_or_none(POD.path(), query) or ())
    return [pod for pod in pods if pod.daemon_set not in listed]


def _pod_labels(daemon_set: StackDaemonSet) -> dict[str, str]:
    labels: dict[str, str] = daemon_set.item["spec"]["selector"].get("matchLabels", {})
    return labels


def _recognized_pods(pods: Sequence[Pod]) -> list[StackPod]:
    found = []
    for pod in pods:
        if recognized := recognize_pod(pod):
            metadata = pod["metadata"]
            owners = (owner for owner in metadata.get("ownerReferences", ()) if owner["kind"] == "DaemonSet")
            daemon_set = next((f"{metadata['namespace']}/{owner['name']}" for owner in owners), None)
            found.append(StackPod(recognized, namespaced_name(pod), pod["spec"]["nodeName"], daemon_set))
    return found
