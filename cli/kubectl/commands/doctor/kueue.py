"""Checks that Kueue really counts our DeviceClasses: that they are mapped, have a quota, and are loaded."""

import re
from collections.abc import AsyncIterator, Iterator, Sequence

from gpuyard.allocator.kueue import mappings
from gpuyard.allocator.kueue.config import EXTENDED_RESOURCE_GATES, MAPS_EXTENDED_RESOURCES_FROM, KueueConfig
from gpuyard.allocator.requests import class_filter
from gpuyard.api.labels import MANAGED_BY
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared.allocator_snapshot import read_snapshot
from gpuyard.cli.kubectl.shared.output import join_names
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CLUSTER_QUEUE, CONFIG_MAP, POD
from gpuyard.kube.objects import ConfigMap, GenericObject, Pod
from gpuyard.kube.quantities import parse_amount
from gpuyard.kube.versions import parse_version

_CHECK = "kueue"
_COUNTS_CLAIMS_FROM = (0, 14)
_COUNTS_CLAIMS_BY_DEFAULT_FROM = (0, 18)


async def check_kueue(client: Client, config_map_name: str, *, required: bool) -> AsyncIterator[Finding]:
    """`config_map_name` is `namespace/name`. Unless Kueue is `required`, a cluster without it is fine."""
    queues = await client.list_or_none(CLUSTER_QUEUE.path())
    if queues is None:
        message = "Kueue 0.15 or later is not installed, so it enforces no GPU quota"
        yield (
            _failure(message, "Install Kueue 0.18 or later.")
            if required
            else Finding(_CHECK, Result.OK, message)
        )
        return
    namespace, _, name = config_map_name.partition("/")
    config_map = await client.get_or_none(CONFIG_MAP.path(namespace, name)) if name else None
    if not config_map:
        fix = "Name Kueue's ConfigMap with --kueue-config."
        yield Finding(_CHECK, Result.UNKNOWN, f"there is no ConfigMap {config_map_name}", fix)
        return
    config = KueueConfig.of(config_map)
    if config.problem:
        message = f"the ConfigMap {config_map_name} cannot be read: {config.problem}"
        yield _failure(message, "Correct Kueue's configuration.")
        return

    extended_resources, overlaps = await _read_our_classes(client)
    with_quota = _resources_with_quota(queues)
    kueue_pods = await client.list_or_none(POD.path(namespace)) or []
    failures = list(check_running_kueue(kueue_pods, config_map, sorted(extended_resources - with_quota)))

    quota_names = config.quota_names
    needed = mappings.needed(overlaps, quota_names)
    mapping_fix = mappings.fix(mappings.advise(overlaps, quota_names), quota_names)
    if unmapped := [name for name in needed if name not in quota_names]:
        message = f"Kueue's ConfigMap {config_map_name} does not count {join_names(unmapped)}"
        failures.append(_failure(message, mapping_fix or mappings.TOO_MANY))
    elif without_quota := [name for name in needed if quota_names[name] not in with_quota]:
        missing = join_names(quota_names[name] for name in without_quota)
        fix = mapping_fix or f"Give a ClusterQueue a quota of {missing}, or set the policy's enableKueue."
        failures.append(_failure(f"no ClusterQueue has a quota for {join_names(without_quota)}", fix))

    for failure in failures:
        yield failure
    if not failures:
        message = f"Kueue counts {join_names(needed)}" if needed else "no class of gpuyard's has a device yet"
        yield Finding(_CHECK, Result.OK, message)


def check_running_kueue(
    pods: Sequence[Pod], config_map: ConfigMap, resources_without_quota: Sequence[str]
) -> Iterator[Finding]:
    """Check that Kueue has loaded its current configuration, and that its version and gates count claims."""
    name = config_map["metadata"]["name"]
    namespace = config_map["metadata"]["namespace"]
    kueue_pods = [pod for pod in pods if _mounts_config_map(pod, name)]
    start_times = list(filter(None, map(_start_time, kueue_pods)))
    if not start_times:
        yield _failure(f"no pod in {namespace} runs with the ConfigMap {name}", "Start Kueue.")
        return
    # Kueue reads its configuration only when it starts.
    if min(start_times) < _last_edit_time(config_map):
        fix = f"kubectl rollout restart deployment --namespace {namespace}"
        yield _failure("Kueue has not been restarted since its configuration changed", fix)

    container = kueue_pods[0]["spec"]["containers"][0]
    version = parse_version(container["image"].partition("@")[0].rpartition("/")[2].partition(":v")[2])
    # A gate is set either by a flag, as Name=true, or in the file, as `Name: true`.
    settings = f"{container.get('args')} {config_map['data']}".replace(": ", "=")
    if not _counts_claims(version, settings):
        fix = "Use Kueue 0.18 or later with its gate KueueDRAIntegration on."
        yield _failure("this Kueue does not count claims", fix)
    elif resources_without_quota and not _maps_extended_resources(version, settings):
        message = (
            f"this Kueue charges a request for {join_names(resources_without_quota)} under that name, "
            "for which no ClusterQueue has a quota, so it admits no such workload"
        )
        yield _failure(message, "Use Kueue 0.19 or later with its default gates.")


def _failure(message: str, fix: str) -> Finding:
    return Finding(_CHECK, Result.FAILED, message, fix)


async def _read_our_classes(client: Client) -> tuple[set[str], set[frozenset[str]]]:
    """Return the extended resources of our non-empty classes, and the classes that share each GPU."""
    snapshot = await read_snapshot(client, required=False)
    extended_resources = set()
    classes_by_gpu: dict[object, set[str]] = {}
    for name, device_class in snapshot.classes.items():
        if not MANAGED_BY.items() <= device_class["metadata"].get("labels", {}).items():
            continue
        for device in filter(class_filter(snapshot, name), snapshot.all_devices()):
            if resource := device_class.get("spec", {}).get("extendedResourceName"):
                extended_resources.add(resource)
            # A whole GPU and its partitions are separate devices that have one counter set in common.
            classes_by_gpu.setdefault(device.counter_set or device, set()).add(name)
    return extended_resources, set(map(frozenset, classes_by_gpu.values()))


def _resources_with_quota(queues: Sequence[GenericObject]) -> set[str]:
    names = set()
    for queue in queues:
        can_borrow = queue["spec"].get("cohortName")
        flavors = [flavor for group in queue["spec"].get("resourceGroups", ()) for flavor in group["flavors"]]
        for flavor in flavors:
            for resource in flavor["resources"]:
                if can_borrow or parse_amount(str(resource["nominalQuota"])):
                    names.add(resource["name"])
    return names


def _mounts_config_map(pod: Pod, name: str) -> bool:
    return any(volume.get("configMap", {}).get("name") == name for volume in pod["spec"].get("volumes", ()))


def _start_time(pod: Pod) -> str | None:
    """Return when the pod's first container started, if it is running."""
    statuses = pod["status"].get("containerStatuses")
    return statuses[0]["state"].get("running", {}).get("startedAt") if statuses else None


def _last_edit_time(config_map: ConfigMap) -> str:
    entries = config_map["metadata"].get("managedFields", ())
    return max(
        (entry.get("time", "") for entry in entries if "f:data" in entry.get("fieldsV1", ())), default=""
    )


def _counts_claims(version: tuple[int, ...], settings: str) -> bool:
    """An image whose tag is not a version counts as a current one."""
    if "KueueDRAIntegration=false" in settings:
        return False
    if not version or version >= _COUNTS_CLAIMS_BY_DEFAULT_FROM:
        return True
    return version >= _COUNTS_CLAIMS_FROM and "DynamicResourceAllocation=true" in settings


def _maps_extended_resources(version: tuple[int, ...], settings: str) -> bool:
    """Return whether a request for a class's extended resource is charged to the class's quota."""
    if gate := re.search(f"(?:{'|'.join(EXTENDED_RESOURCE_GATES)})=(true|false)", settings):
        return gate[1] == "true"
    return not version or version >= MAPS_EXTENDED_RESOURCES_FROM
