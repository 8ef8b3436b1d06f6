"""Whether Kueue really counts our classes: mapped, under a quota, and loaded."""

import re
from collections.abc import AsyncIterator, Iterator, Sequence

from gpuyard.allocator import requests, snapshot
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared.output import some
from gpuyard.controller.kueue import mappings
from gpuyard.controller.kueue.config import EXTENDED_RESOURCE_GATES, MAPS_EXTENDED_RESOURCES_FROM, KueueConfig
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CLUSTER_QUEUE, CONFIG_MAP, POD
from gpuyard.kube.quantities import parse_amount
from gpuyard.kube.versions import parse_version

_CHECK = "kueue"
_COUNTS_FROM, _BY_DEFAULT_FROM = (0, 14), (0, 18)


async def check(client: Client, where: str, *, asked: bool) -> AsyncIterator[Finding]:
    if (queues := await client.list_or_none(CLUSTER_QUEUE.path())) is None:
        result, fix = (Result.FAILED, "Install Kueue 0.18 or later.") if asked else (Result.OK, "")
        yield Finding(_CHECK, result, "Kueue 0.15 or later is not installed, so no quota holds", fix)
        return
    namespace, _, name = where.partition("/")
    if not (stored := name and await client.get_or_none(CONFIG_MAP.path(namespace, name))):
        yield Finding(
            _CHECK, Result.UNKNOWN, f"there is no ConfigMap {where}", "Name Kueue's with --kueue-config."
        )
        return
    if (config := KueueConfig.of(stored)).problem:
        yield Finding(
            _CHECK, Result.FAILED, f"the ConfigMap {where} cannot be read: {config.problem}", "Mend it."
        )
        return
    classes, overlaps = await _classes(client)
    covered = {
        resource["name"]
        for queue in queues
        for group in queue["spec"].get("resourceGroups", ())
        for flavor in group["flavors"]
        for resource in flavor["resources"]
        if parse_amount(str(resource["nominalQuota"])) or queue["spec"].get("cohortName")
    }
    uncovered = sorted({resource for resource in classes.values() if resource and resource not in covered})
    found = [*check_running_kueue(await client.list_or_none(POD.path(namespace)) or (), stored, uncovered)]
    mapped = config.quota_names
    needed = mappings.needed(overlaps, mapped)
    remap = mappings.fix(mappings.advise(overlaps, mapped), mapped)
    if unmapped := [name for name in needed if name not in mapped]:
        message = f"its ConfigMap {where} does not count {some(unmapped)}"
        found.append(Finding(_CHECK, Result.FAILED, message, remap or mappings.TOO_MANY))
    elif bare := [name for name in needed if mapped[name] not in covered]:
        names = some({mapped[name] for name in bare})
        fix = remap or f"Give a ClusterQueue a quota of {names}, or set the policy's enableKueue."
        found.append(Finding(_CHECK, Result.FAILED, f"no ClusterQueue has a quota for {some(bare)}", fix))
    fine = Finding(
        _CHECK, Result.OK, f"it counts {some(needed)}" if needed else "no class of ours has a device yet"
    )
    for finding in found or [fine]:
        yield finding


async def _classes(client: Client) -> tuple[dict[str, str | None], set[frozenset[str]]]:
    """Our classes that have a device, with their extended resources, and the sets that share a GPU."""
    found = await snapshot.read(client, needed=False)
    ours = (
        name
        for name, own in found.classes.items()
        if MANAGED_BY.items() <= own["metadata"].get("labels", {}).items()
    )
    devices = [device for own in found.devices.values() for device in own]
    resources: dict[str, str | None] = {}
    by_gpu: dict[object, set[str]] = {}
    for name in sorted(ours):
        for device in filter(requests.members(found, name), devices):
            resources[name] = found.classes[name].get("spec", {}).get("extendedResourceName")
            # The forms of one card have its counter set in common.
            gpu = next((counter[:3] for counter in device.counters), device)
            by_gpu.setdefault(gpu, set()).add(name)
    return resources, set(map(frozenset, by_gpu.values()))


def check_running_kueue(pods: Sequence[Json], stored: Json, uncovered: Sequence[str]) -> Iterator[Finding]:
    """Kueue reads its file only as it starts. `uncovered` are our extended resources that have no quota."""
    name, namespace = stored["metadata"]["name"], stored["metadata"]["namespace"]
    users = [
        p
        for p in pods
        if any(v.get("configMap", {}).get("name") == name for v in p["spec"].get("volumes", ()))
    ]
    states = [own["state"] for pod in users for own in pod["status"].get("containerStatuses", ())[:1]]
    if not (starts := [state["running"]["startedAt"] for state in states if "running" in state]):
        yield Finding(
            _CHECK, Result.FAILED, f"no pod in {namespace} runs with the ConfigMap {name}", "Start Kueue."
        )
        return
    edits = [
        own.get("time", "")
        for own in stored["metadata"].get("managedFields", ())
        if "f:data" in own.get("fieldsV1", ())
    ]
    if min(starts) < max(edits, default=""):
        fix = f"kubectl rollout restart deployment --namespace {namespace}"
        yield Finding(_CHECK, Result.FAILED, "it has not been restarted since its configuration changed", fix)
    container = users[0]["spec"]["containers"][0]
    release = parse_version(container["image"].partition("@")[0].rpartition("/")[2].partition(":v")[2])
    settings = f"{container.get('args')} {stored['data']}".replace(": ", "=")
    off = _COUNTS_FROM <= release < _BY_DEFAULT_FROM and "DynamicResourceAllocation=true" not in settings
    if off or () < release < _COUNTS_FROM or "KueueDRAIntegration=false" in settings:
        fix = "Use Kueue 0.18 or later with its gate KueueDRAIntegration on."
        yield Finding(_CHECK, Result.FAILED, "this Kueue does not count claims", fix)
    elif uncovered and not _maps_extended_resources(release, settings):
        message = (
            f"this Kueue charges a request for {some(uncovered)} under that name, for which no ClusterQueue "
            "has a quota, so it admits no such workload"
        )
        fix = "Use Kueue 0.19 or later with its default gates."
        yield Finding(_CHECK, Result.FAILED, message, fix)


def _maps_extended_resources(release: tuple[int, ...], settings: str) -> bool:
    """Whether a request for a class's extended resource is charged to the name that the class maps to."""
    if gate := re.search(f"(?:{'|'.join(EXTENDED_RESOURCE_GATES)})=(true|false)", settings):
        return gate[1] == "true"
    return not () < release < MAPS_EXTENDED_RESOURCES_FROM
