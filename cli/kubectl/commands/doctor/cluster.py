"""The cluster-wide checks: versions, feature gates, Pod Security, other plugins and the policy."""

from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus

from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared import feature_gates
from gpuyard.cli.kubectl.shared.other_stacks import list_stack_daemon_sets
from gpuyard.cli.kubectl.shared.output import counted, join_names
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NAMESPACE, NODE, POD, RESOURCE_SLICE
from gpuyard.kube.objects import GenericObject
from gpuyard.kube.pods import namespaced_name
from gpuyard.kube.versions import miscounts_capacity, parse_version

_MIN_VERSION = (1, 31)
_MIN_VERSION_FOR_DRA = (1, 34, 2)
_ENFORCE_LABEL = "pod-security.kubernetes.io/enforce"
_COST_OF_GATE_OFF = {
    feature_gates.DEVICE_TAINTS: "an unhealthy GPU is withdrawn, so not even a monitoring pod can claim it",
    feature_gates.PARTITIONABLE_DEVICES: "MIG instances come only from layouts, and are not made on demand",
    feature_gates.CONSUMABLE_CAPACITY: "a claim cannot ask for an amount of a shared GPU",
    feature_gates.EXTENDED_RESOURCE: "pods that ask for GPUs in resources.limits need a node in dp mode",
}
# The policy's `errors` repeat these conditions, which other findings already report.
_REPORTED_CONDITIONS = ("Ready", "NodesCapable", "KueueReady")


async def check_versions(client: Client, server: str) -> AsyncIterator[Finding]:
    if parse_version(server) < _MIN_VERSION:
        yield Finding("kubernetes", Result.FAILED, f"{server} is too old", "Upgrade to 1.34.2 or later.")
        return
    old_kubelets = []
    for row in await client.list_table(NODE.path()) or ():
        version = parse_version(row["Version"])
        if version and version < _MIN_VERSION_FOR_DRA:
            old_kubelets.append(row["Name"])
    fix = "Upgrade to 1.34.2 or later, or use dp mode: --set policy.spec.resourceRegistration=dp"
    if parse_version(server) < _MIN_VERSION_FOR_DRA:
        yield Finding("kubernetes", Result.WARNING, f"{server} is too old for DRA", fix)
    elif old_kubelets:
        message = f"the kubelet of {join_names(old_kubelets)} is too old for DRA"
        yield Finding("kubernetes", Result.WARNING, message, fix)
    else:
        yield Finding("kubernetes", Result.OK, server)


async def check_feature_gates(client: Client, server: str) -> AsyncIterator[Finding]:
    if not await feature_gates.serves_dra(client):
        fix = f"Enable {RESOURCE_SLICE.api_version} and the gate DynamicResourceAllocation, or use dp mode."
        yield Finding("gates", Result.WARNING, "the cluster does not serve DRA", fix)
        return
    enabled = [gate for gate in _COST_OF_GATE_OFF if await feature_gates.is_gate_on(client, gate)]
    buggy_gate = feature_gates.CONSUMABLE_CAPACITY if miscounts_capacity(server) else None
    for gate, cost in _COST_OF_GATE_OFF.items():
        if gate in enabled:
            continue
        if gate == buggy_gate:
            fix = "Upgrade to 1.35 or later before you turn it on, because it can crash this scheduler."
        else:
            fix = (
                f"Add --feature-gates={gate}=true "
                "to the API server, scheduler, controller manager and kubelets."
            )
        yield Finding("gates", Result.WARNING, f"{gate} is off: {cost}", fix)
    if buggy_gate in enabled:
        message = (
            f"this scheduler mishandles {buggy_gate}: a claim can crash it, "
            "and gpuyard advertises each share of a GPU as a separate device"
        )
        yield Finding("gates", Result.WARNING, message, "Upgrade to 1.35 or later, or turn that gate off.")
    if enabled:
        yield Finding("gates", Result.OK, f"the API server has {', '.join(enabled)}")


async def check_pod_security(client: Client, namespace: str, *, installed: bool) -> AsyncIterator[Finding]:
    stored = await client.get_or_none(NAMESPACE.path(name=namespace))
    level = stored["metadata"].get("labels", {}).get(_ENFORCE_LABEL) if stored else None
    if not stored or not (level or installed):
        yield Finding("pod-security", Result.OK, f"the namespace {namespace} will be labelled privileged")
        return
    container = {"name": "probe", "image": "probe", "securityContext": {"privileged": True}}
    probe = {"metadata": {"generateName": "probe-"}, "spec": {"containers": [container]}}
    try:
        await client.create(POD.path(namespace), probe, dry_run=True)
    except ApiError as error:
        # RBAC and quota answer 403 Forbidden too, and only the message names the admission plugin.
        if error.status != HTTPStatus.FORBIDDEN or "PodSecurity" not in error.server_message:
            raise
        message = (
            f"the namespace {namespace} enforces {level or 'a default level'}, and the agent is privileged"
        )
        fix = f"kubectl label namespace {namespace} {_ENFORCE_LABEL}=privileged --overwrite"
        yield Finding("pod-security", Result.FAILED, message, fix)
    else:
        yield Finding("pod-security", Result.OK, f"the namespace {namespace} admits privileged pods")


async def check_competing_plugins(client: Client) -> AsyncIterator[Finding]:
    competitors = [
        daemon_set
        for daemon_set in await list_stack_daemon_sets(client)
        if daemon_set.recognized.role.advertises_gpus
        and daemon_set.item["status"].get("currentNumberScheduled")
    ]
    for daemon_set in competitors:
        name = namespaced_name(daemon_set.item)
        nodes = counted(daemon_set.item["status"]["currentNumberScheduled"], "node")
        if daemon_set.recognized.switch_label:
            fix = (
                f"gpuyard only observes the nodes of {name}, unless they have a mode label. "
                "To take them over, start with `kubectl gpu migrate plan`."
            )
        else:
            fix = (
                "Install with --set policy.spec.resourceRegistration=none, "
                "and see `kubectl gpu migrate plan`. "
                f"The agent advertises nothing on a node until {name} has left it."
            )
        yield Finding("rivals", Result.WARNING, f"the DaemonSet {name} advertises GPUs on {nodes}", fix)
    if not competitors:
        yield Finding("rivals", Result.OK, "no DaemonSet runs a vendor's device plugin or DRA driver")


async def check_policies(policies: Sequence[GenericObject]) -> AsyncIterator[Finding]:
    if not policies:
        yield Finding("gpuyard", Result.OK, "the cluster has no ClusterPolicy yet")
    for policy in policies:
        name = policy["metadata"]["name"]
        conditions = conditions_by_type(policy)
        ready = conditions.get("Ready")
        fix = f"kubectl describe gpupolicy {name}"
        if not ready:
            message = f"no controller has seen the policy {name}"
            yield Finding("gpuyard", Result.FAILED, message, "Read the controller's log.")
        elif ready["status"] == "True":
            yield Finding("gpuyard", Result.OK, f"the policy {name} is ready")
        else:
            result = Result.WARNING if ready["reason"] == "Ignored" else Result.FAILED
            yield Finding("gpuyard", result, f"the policy {name}: {ready['message']}", fix)
        reported = {conditions.get(kind, {}).get("message") for kind in _REPORTED_CONDITIONS}
        for error in policy.get("status", {}).get("errors", ()):
            if error not in reported:
                yield Finding("gpuyard", Result.WARNING, error.splitlines()[0], fix)
