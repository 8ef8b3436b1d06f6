"""The checks of the cluster as a whole."""

import re
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.names import DOMAIN
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared.output import counted, some
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import DAEMON_SET, DEVICE_CLASS, NAMESPACE, NODE, POD, RESOURCE_SLICE
from gpuyard.kube.versions import miscounts_capacity, parse_version

_FOR_DRA, _OLDEST = (1, 34, 2), (1, 31)
_ENFORCE = "pod-security.kubernetes.io/enforce"
_COUNTERS = {"sharedCounters": [{"name": "probe", "counters": {"one": {"value": "1"}}}]}
_GATES: dict[str, tuple[Json, str]] = {
    "DRADeviceTaints": (
        {"taints": [{"key": "probe", "effect": "NoSchedule"}]},
        "a bad GPU is withdrawn, so that no monitor can claim it either",
    ),
    "DRAPartitionableDevices": (_COUNTERS, "MIG instances come only from layouts"),
    "DRAConsumableCapacity": (
        {"allowMultipleAllocations": True},
        "a claim cannot ask for an amount of a shared GPU",
    ),
    "DRAExtendedResource": (
        {"extendedResourceName": f"{DOMAIN}/probe"},
        "pods that ask for nvidia.com/gpu need dp mode",
    ),
}
_PLUGIN_FOLDERS = re.compile("/(device-plugins|plugins_registry)/?$")
_RIVALS = re.compile(
    "nvidia.*(device-plugin|dra-driver)|(k8s-)?dra-driver-(nvidia-)?gpu|intel-gpu-(plugin|resource-driver)"
)


async def versions(client: Client, server: str) -> AsyncIterator[Finding]:
    if parse_version(server) < _OLDEST:
        yield Finding("kubernetes", Result.FAILED, f"{server} is too old", "Upgrade to 1.34.2 or later.")
        return
    old = [
        row["Name"]
        for row in await client.list_table(NODE.path()) or ()
        if () < parse_version(row["Version"]) < _FOR_DRA
    ]
    if parse_version(server) < _FOR_DRA or old:
        what = f"the kubelet of {some(old)}" if parse_version(server) >= _FOR_DRA else server
        fix = "Upgrade to 1.34.2 or later, or use dp mode: --set policy.spec.resourceRegistration=dp"
        yield Finding("kubernetes", Result.WARNING, f"{what} is too old for DRA", fix)
    else:
        yield Finding("kubernetes", Result.OK, server)


async def gates(client: Client, server: str) -> AsyncIterator[Finding]:
    if not await client.get_or_none(RESOURCE_SLICE.path(), {"limit": 1}):
        fix = f"Enable {RESOURCE_SLICE.api_version} and the gate DynamicResourceAllocation, or use dp mode."
        yield Finding("gates", Result.WARNING, "the cluster does not serve DRA", fix)
        return
    off = [name for name in _GATES if not await is_on(client, name)]
    harmful = "DRAConsumableCapacity" if miscounts_capacity(server) else None
    upgrade = "Upgrade to 1.35 or later"
    for name in off:
        fix = (
            f"Add --feature-gates={name}=true to the API server, scheduler, controller manager and kubelets."
        )
        if name == harmful:
            fix = f"{upgrade} before you turn it on: with it, this scheduler can crash."
        yield Finding("gates", Result.WARNING, f"{name} is off: {_GATES[name][1]}", fix)
    if harmful and harmful not in off:
        message = f"this scheduler mishandles {harmful}: shares are replicas, and a claim can crash it"
        yield Finding("gates", Result.WARNING, message, f"{upgrade}, or turn that gate off.")
    if on := [name for name in _GATES if name not in off]:
        yield Finding("gates", Result.OK, f"the API server has {', '.join(on)}")


async def is_on(client: Client, gate: str) -> bool:
    """The server drops the fields of a gate that is off, even in a dry run."""
    fields, kind = _GATES[gate][0], DEVICE_CLASS if gate == "DRAExtendedResource" else RESOURCE_SLICE
    pool = {"driver": f"probe.{DOMAIN}", "allNodes": True, "pool": {"name": "probe", "resourceSliceCount": 1}}
    spec = pool | (fields if fields is _COUNTERS else {"devices": [{"name": "probe", **fields}]})
    body = {"metadata": {"generateName": "probe-"}, "spec": spec if kind is RESOURCE_SLICE else fields}
    kept = (await client.create(kind.path(), body, dry_run=True))["spec"]
    return fields.keys() <= {*kept, *(kept.get("devices") or [{}])[0]}


async def pod_security(client: Client, namespace: str, *, installed: bool) -> AsyncIterator[Finding]:
    found = await client.get_or_none(NAMESPACE.path(name=namespace))
    level = found and found["metadata"].get("labels", {}).get(_ENFORCE)
    if not (found and (level or installed)):
        yield Finding("pod-security", Result.OK, f"the namespace {namespace} will be labelled privileged")
        return
    container = {"name": "probe", "image": "probe", "securityContext": {"privileged": True}}
    body = {"metadata": {"generateName": "probe-"}, "spec": {"containers": [container]}}
    try:
        await client.create(POD.path(namespace), body, dry_run=True)
        yield Finding("pod-security", Result.OK, f"the namespace {namespace} admits privileged pods")
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN or "PodSecurity" not in str(error):
            raise
        message = (
            f"the namespace {namespace} enforces {level or 'a default level'}, and the agent is privileged"
        )
        fix = f"kubectl label namespace {namespace} {_ENFORCE}=privileged --overwrite"
        yield Finding("pod-security", Result.FAILED, message, fix)


async def rivals(client: Client) -> AsyncIterator[Finding]:
    found = [own for own in await client.list_or_none(DAEMON_SET.path()) or () if _is_rival(own)]
    for own in found:
        name, count = "{namespace}/{name}".format(**own["metadata"]), own["status"]["currentNumberScheduled"]
        fix = (
            "Install with --set policy.spec.resourceRegistration=none, and see `kubectl gpu migrate plan`. "
            f"The agent offers nothing on a node until {name} has left it."
        )
        yield Finding(
            "rivals", Result.WARNING, f"the DaemonSet {name} offers GPUs on {counted(count, 'node')}", fix
        )
    if not found:
        yield Finding("rivals", Result.OK, "no DaemonSet runs a vendor's device plugin or DRA driver")


async def installation(policies: Sequence[Json]) -> AsyncIterator[Finding]:
    if not policies:
        yield Finding("gpuyard", Result.OK, "it has no ClusterPolicy here yet")
    for policy in policies:
        name, status, ready = (
            policy["metadata"]["name"],
            policy.get("status", {}),
            conditions_by_type(policy).get("Ready"),
        )
        fix = f"kubectl describe gpupolicy {name}"
        if not ready:
            yield Finding(
                "gpuyard",
                Result.FAILED,
                f"no controller has seen the policy {name}",
                "Read the controller's log.",
            )
        elif ready["status"] == "True":
            yield Finding("gpuyard", Result.OK, f"the policy {name} is ready")
        else:
            result = Result.WARNING if ready["reason"] == "Ignored" else Result.FAILED
            yield Finding("gpuyard", result, f"the policy {name}: {ready['message']}", fix)
        told = {
            conditions_by_type(policy).get(own, {}).get("message")
            for own in ("Ready", "NodesCapable", "KueueReady")
        }
        for text in (own for own in status.get("errors", ()) if own not in told):
            yield Finding("gpuyard", Result.WARNING, text.splitlines()[0], fix)


def _is_rival(item: Json) -> bool:
    pod = item["spec"]["template"]["spec"]
    if MANAGED_BY.items() <= item["metadata"].get("labels", {}).items() or not item["status"].get(
        "currentNumberScheduled"
    ):
        return False
    registers = any(
        _PLUGIN_FOLDERS.search(own.get("hostPath", {}).get("path", "")) for own in pod.get("volumes", ())
    )
    return registers and any(
        _RIVALS.search(own) for own in (item["metadata"]["name"], *(c["image"] for c in pod["containers"]))
    )
