"""The check that names each component of another GPU stack that still runs on a node of ours."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence

from gpuyard.api.modes import MODE_LABEL, Mode
from gpuyard.api.physicalgpu.names import ManagementState
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared.cluster import node_statuses
from gpuyard.cli.kubectl.shared.other_stacks import StackPod, list_stack_daemon_sets, stack_pods_by_node
from gpuyard.cli.kubectl.shared.output import counted
from gpuyard.cli.kubectl.shared.physicalgpus import list_gpu_rows_or_none
from gpuyard.domain.text import join_truncated
from gpuyard.kube.client import Client
from gpuyard.kube.objects import GenericObject
from gpuyard.vendors.stack_components import SWITCHED_OFF, SWITCHED_ON, Role

CHECK = "other-stack"

_MAX_NAMED_PODS = 3
_MAX_NODES_IN_COMMAND = 10
_NOT_OURS = (ManagementState.EXCLUDED, ManagementState.ORPHANED)


async def check_other_stacks(
    client: Client, policies: Sequence[GenericObject], selector: str | None
) -> AsyncIterator[Finding]:
    # The label is asked for too, since an agent that is down leaves its PhysicalGPUs as they were.
    not_observed = f"{MODE_LABEL}!={Mode.NONE}"
    nodes = await node_statuses(client, ",".join(filter(None, (selector, not_observed))))
    served = {
        (row.node, row.vendor.lower())
        for row in await list_gpu_rows_or_none(client) or ()
        if row.node in nodes and row.management_state not in _NOT_OURS
    }
    if not served:
        return
    by_node = await stack_pods_by_node(client, await list_stack_daemon_sets(client))
    pods = [pod for on_node in by_node.values() for pod in on_node]
    if any(policy["spec"].get("resourceRegistration") == Mode.NONE for policy in policies):
        not_observed = f"{MODE_LABEL} in ({Mode.DP},{Mode.DRA})"
    for finding in findings(pods, served, ",".join(filter(None, (selector, not_observed)))):
        yield finding


def findings(
    pods: Iterable[StackPod], served: Collection[tuple[str, str]], selector: str
) -> Iterator[Finding]:
    """Yield a finding for each component, and those that clash first.

    `served` has each node whose GPUs are ours, with their vendor, and `selector` selects those nodes.
    """
    groups = defaultdict(list)
    for pod in pods:
        if (pod.node, pod.recognized.vendor) in served:
            # An operator has a DaemonSet of its driver for each OS or kernel, and one label stops them all.
            owner = pod.daemon_set and (pod.recognized.switch_label or pod.daemon_set)
            groups[not pod.recognized.clashes, pod.recognized.role, owner or ""].append(pod)
    for _, group in sorted(groups.items()):
        yield _finding(sorted(group, key=lambda pod: (pod.node, pod.name)), selector)
    if not groups:
        nodes = counted(len({node for node, _ in served}), "node")
        yield Finding(
            CHECK, Result.OK, f"nothing of another GPU stack runs on the {nodes} that gpuyard serves"
        )


def _finding(pods: Sequence[StackPod], selector: str) -> Finding:
    found = pods[0].recognized
    nodes = counted(len({pod.node for pod in pods}), "node")
    named = join_truncated([f"{pod.name} on {pod.node}" for pod in pods], _MAX_NAMED_PODS)
    message = f"another stack's {found.role} runs on {nodes} of ours ({named})"
    if not found.clashes:
        fix = ""
        if found.role is Role.DRIVER and found.switch_label:
            fix = "Hand the driver over before you remove the operator, which would unload it under the pods."
        return Finding(CHECK, Result.OK, f"{message}, and may stay", fix)
    # Monitoring that somebody has installed by itself may well be meant to stay, and stops no pod.
    is_own_monitoring = found.role in (Role.EXPORTER, Role.DCGM) and not found.switch_label
    result = Result.WARNING if is_own_monitoring else Result.FAILED
    return Finding(CHECK, result, f"{message}; it {found.component.clash}", _cure(pods, selector))


def _cure(pods: Sequence[StackPod], selector: str) -> str:
    first = pods[0]
    role, switch = first.recognized.role, first.recognized.switch_label
    if not first.daemon_set:
        return (
            f"No DaemonSet owns the pods of the {role}. Delete them, or their manifests if they are static."
        )
    if not switch:
        return (
            f"Uninstall the {role}, or give the DaemonSet {first.daemon_set} "
            "a node affinity that keeps it off gpuyard's nodes."
        )
    nodes = list(dict.fromkeys(pod.node for pod in pods))
    is_short = len(nodes) <= _MAX_NODES_IN_COMMAND
    target = " ".join(nodes) if is_short else f"-l '{switch}={SWITCHED_ON},{selector}'"
    return f"kubectl label --overwrite node {target} {switch}={SWITCHED_OFF}"
