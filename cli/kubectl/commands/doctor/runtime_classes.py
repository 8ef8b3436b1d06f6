"""Checks what workloads owe to a container toolkit. It reports nothing where gpuyard's own classes serve."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress

from pydantic import ValidationError

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.output import counted, join_names
from gpuyard.cli.kubectl.shared.runtime_classes import (
    RuntimeClasses,
    is_operators,
    is_ours,
    needs_toolkit,
    read_runtime_classes,
)
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE, POD
from gpuyard.kube.objects import GenericObject, Node, Pod
from gpuyard.kube.pods import namespaced_name, unfinished_pods_selector
from gpuyard.kube.runtime_handlers import STANDARD_HANDLERS, reported_handlers
from gpuyard.vendors.maintenance_lookup import toolkit_provider
from gpuyard.vendors.other_stacks import recognize_pod
from gpuyard.vendors.registry import vendor_profile
from gpuyard.vendors.runtime_class_handler import has_toolkit_vendors_gpus

_CHECK = "toolkit"
_AGENT_LABELS = {"app.kubernetes.io/name": "gpuyard-agent"}
_MAX_NODES_SEARCHED = 50


async def check_runtime_classes(
    client: Client, policies: Sequence[GenericObject], selector: str | None
) -> AsyncIterator[Finding]:
    facts = await read_runtime_classes(client, _spec_in_force(policies))
    selected = await list_required(client, NODE, {"labelSelector": selector}) if selector else facts.nodes
    nodes = [node for node in selected if facts.runs_operators_toolkit(node) or _has_vendors_gpus(node)]
    for finding in class_findings(facts, nodes):
        yield finding
    searched = {_name(node): node for node in nodes[:_MAX_NODES_SEARCHED]}
    listings = await asyncio.gather(*(_pods_on(client, name) for name in searched))
    for finding in pod_findings(facts, searched, [pod for pods in listings for pod in pods]):
        yield finding
    if len(nodes) > len(searched) and facts.operator_toolkits:
        message = f"the pods of only {len(searched)} of {counted(len(nodes), 'GPU node')} were checked"
        yield Finding(_CHECK, Result.UNKNOWN, message, "Choose the others with -l.")


def class_findings(facts: RuntimeClasses, nodes: Sequence[Node]) -> Iterator[Finding]:
    """`nodes` are those with GPUs that the toolkit concerns."""
    if without_cdi := [_name(node) for node in nodes if facts.loses_cdi(node)]:
        message = (
            f"containerd on {join_names(without_cdi)} is older than 2.0, so CDI may go off with the "
            "operator's toolkit, and no new pod would then get a GPU"
        )
        fix = "Add containerd to runtime.configure in the policy before you remove the operator."
        yield Finding(_CHECK, Result.WARNING, message, fix)
    handlers = toolkit_provider().handlers
    for name, stored in sorted(facts.classes.items()):
        is_relevant = is_operators(stored) or name in handlers or stored["handler"] in handlers
        # The policy's conditions report on the classes that gpuyard has created.
        if nodes and is_relevant and not is_ours(stored):
            yield _class_finding(facts, name, nodes)


def pod_findings(facts: RuntimeClasses, nodes: Mapping[str, Node], pods: Sequence[Pod]) -> Iterator[Finding]:
    cannot_restart, have_no_gpu, will_have_no_gpu = [], [], []
    for pod in pods:
        # The other stack's own pods go with it, and the agent stops asking for the toolkit by itself.
        if _AGENT_LABELS.items() <= pod["metadata"].get("labels", {}).items() or recognize_pod(pod):
            continue
        node = nodes[pod["spec"]["nodeName"]]
        name = pod["spec"].get("runtimeClassName", "")
        if facts.loses_handler(name, node):
            cannot_restart.append(namespaced_name(pod))
        if not needs_toolkit(pod["spec"]):
            continue
        if facts.loses_toolkit(node):
            will_have_no_gpu.append(namespaced_name(pod))
        elif name in facts.classes and facts.classes[name]["handler"] in STANDARD_HANDLERS:
            have_no_gpu.append(namespaced_name(pod))
    if cannot_restart:
        message = (
            "these pods will keep running without the operator, but their containers could not restart, "
            f"because the handler that they started with goes: {join_names(cannot_restart)}"
        )
        fix = (
            "Replace those pods once the operator has gone, or set runtime.toolkitImage to keep the handler."
        )
        yield Finding(_CHECK, Result.WARNING, message, fix)
    variable = toolkit_provider().devices_variable
    fix = "Make those pods request their GPUs, or set runtime.toolkitImage in the policy."
    for names, outcome in (
        (have_no_gpu, "without a toolkit"),
        (will_have_no_gpu, "once the operator has gone"),
    ):
        if names:
            message = f"these pods ask for GPUs only with {variable}, which gives none {outcome}"
            yield Finding(_CHECK, Result.WARNING, f"{message}: {join_names(names)}", fix)


def _class_finding(facts: RuntimeClasses, name: str, nodes: Sequence[Node]) -> Finding:
    stored = facts.classes[name]
    handler = stored["handler"]
    selector = stored.get("scheduling", {}).get("nodeSelector", {})
    nodes = [node for node in nodes if selector.items() <= node["metadata"].get("labels", {}).items()]
    subject = f"the RuntimeClass {name}"
    listed = name in facts.spec.runtime.runtime_classes
    list_it = "" if listed else f"Add {name} to runtime.runtimeClasses in the policy. "
    replace_it = (
        f"{list_it}Run `kubectl delete runtimeclass {name}` when no GPU Operator is left, and gpuyard "
        "creates one that needs no toolkit. k3s restores the class unless it has --disable=runtimes. "
        "Or set runtime.toolkitImage in the policy."
    )
    if missing := [_name(node) for node in nodes if not facts.after_move(name, node).starts]:
        message = f"{subject} has the handler {handler}, which is missing on {join_names(missing)}"
        fix = "Check the operator's toolkit pods on those nodes." if is_operators(stored) else replace_it
        return Finding(_CHECK, Result.WARNING, message, fix)
    verdicts = {_name(node): facts.after_removal(name, node) for node in nodes}
    failing = {node: verdict.explanation for node, verdict in verdicts.items() if not verdict.starts}
    if failing and is_operators(stored):
        reason = next(iter(failing.values()))
        message = f"{subject} goes with the operator, and its pods could not start on {join_names(failing)}"
        fix = list_it.strip() or "Add the handler on those nodes, or have runtime.toolkitImage cover them."
        return Finding(_CHECK, Result.WARNING, f"{message}: {reason}", fix)
    if failing:
        message = f"{subject} would stay, but its handler {handler} goes with the operator"
        return Finding(_CHECK, Result.WARNING, f"{message} on {join_names(failing)}", replace_it)
    if is_operators(stored):
        message = f"{subject} and its handler go with the operator, and gpuyard then creates the class again"
        return Finding(_CHECK, Result.OK, message)
    message = f"{subject} is left alone, and its handler {handler} does not depend on the operator"
    if handler not in STANDARD_HANDLERS and not all(map(reported_handlers, nodes)):
        message += "; not every node reports whether it has that handler"
    return Finding(_CHECK, Result.OK, message)


def _spec_in_force(policies: Sequence[GenericObject]) -> PolicySpec:
    """Before the install, and for a policy that another check reports as invalid, the defaults apply."""
    for policy in policies:
        if policy.get("status", {}).get("namespace"):
            with suppress(ValidationError):
                return PolicySpec.model_validate(policy.get("spec"))
    return PolicySpec.model_validate({"resourceRegistration": Mode.DRA})


def _has_vendors_gpus(node: Node) -> bool:
    """Before any agent has run, only the vendor's own labels and resources show that."""
    labels = node["metadata"].get("labels", {})
    upstream = vendor_profile(toolkit_provider().vendor).upstream
    return (
        has_toolkit_vendors_gpus(labels)
        or any(rule.labels.items() <= labels.items() for rule in upstream.feature_rules)
        or any(map(upstream.is_gpu_resource, node.get("status", {}).get("capacity", {})))
    )


async def _pods_on(client: Client, node: str) -> list[Pod]:
    query = {"fieldSelector": unfinished_pods_selector(node)}
    return await client.list_or_none(POD.path(), query) or []


def _name(node: Node) -> str:
    return node["metadata"]["name"]
