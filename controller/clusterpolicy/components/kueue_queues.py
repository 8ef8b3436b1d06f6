"""The component that creates Kueue's flavors and queues, which share the GPUs equally."""

import math
from collections.abc import Mapping, Sequence

from gpuyard.allocator.device_classes import NEUTRAL_CLASS
from gpuyard.allocator.kueue import mappings
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE, Component, Plan
from gpuyard.controller.clusterpolicy.components.kueue_quotas import Quotas, gpu_quotas, shares
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.domain.text import join_truncated
from gpuyard.kube import kinds

_KINDS = (kinds.RESOURCE_FLAVOR, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE)
# Kueue limits the size of a ClusterQueue's resource groups, and each group needs a flavor of its own.
_RESOURCES_PER_GROUP = 64
_FLAVORS = ("gpuyard", "gpuyard-2", "gpuyard-3", "gpuyard-4")
_MAX_NAMED = 5


def plan(snapshot: Snapshot) -> Plan:
    if not snapshot.spec.enable_kueue:
        return Plan()
    if not snapshot.serves(*_KINDS):
        message = "Kueue 0.15 or later is not installed; the queues will be created once it is"
        return Plan(condition=ConditionResult("False", "NotInstalled", message))
    queues = snapshot.spec.kueue.equal_resources
    if not queues:
        return Plan(
            condition=ConditionResult("False", "NoQueues", "spec.kueue.equalResources lists no queue")
        )
    if snapshot.gpu_classes is None:
        return WAITING_FOR_CACHE

    quotas = gpu_quotas(snapshot)
    gpus = sum(quotas.totals.values())
    if not gpus and not quotas.overlaps:
        return _left_unchanged("NoGPUs", "no node advertises a GPU, so the queues are left as they are")
    mapping_problem = _mapping_problem(snapshot, quotas)
    if not gpus and mapping_problem:
        return Plan(condition=mapping_problem, frozen=True)
    if gpus < len(queues):
        message = f"{len(queues)} queues cannot share {gpus} GPUs, so they are left as they are"
        return _left_unchanged("TooFewGPUs", message)
    quotas_by_queue = shares(snapshot, quotas.totals, len(queues))
    resource_count = len(quotas_by_queue[0])
    if resource_count > _RESOURCES_PER_GROUP * len(_FLAVORS):
        message = f"a queue cannot cover {resource_count} resources; narrow the filters of the GPUClasses"
        return _left_unchanged("TooManyClasses", message)
    return Plan(_objects(snapshot, quotas_by_queue), mapping_problem or _applied(snapshot, quotas))


def _left_unchanged(reason: str, message: str) -> Plan:
    return Plan(condition=ConditionResult("False", reason, message), frozen=True)


def _applied(snapshot: Snapshot, quotas: Quotas) -> ConditionResult:
    message = "the queues share " + ", ".join(f"{total} of {name}" for name, total in quotas.totals.items())
    if snapshot.kueue_config and mappings.has_quota_per_vendor(snapshot.kueue_config.quota_names):
        message += f". Each vendor has its own quota, so Kueue admits no claim of {NEUTRAL_CLASS}"
    if snapshot.extended_resources:
        message += ". Extended resources on DRA nodes need Kueue 0.19 or later"
    return ConditionResult("True", "Applied", message)


def _objects(snapshot: Snapshot, quotas_by_queue: Sequence[Mapping[str, str]]) -> list[Json]:
    flavors = _FLAVORS[: math.ceil(len(quotas_by_queue[0]) / _RESOURCES_PER_GROUP)]
    objects = [kinds.RESOURCE_FLAVOR.manifest(name, None, {}) for name in flavors]
    for queue, quotas in zip(snapshot.spec.kueue.equal_resources, quotas_by_queue, strict=True):
        objects.append(_cluster_queue(queue.name, quotas, flavors))
        for local in queue.local_queues:
            objects.append(
                kinds.LOCAL_QUEUE.manifest(local.name, local.namespace, {"clusterQueue": queue.name})
            )
    return objects


def _cluster_queue(name: str, quotas: Mapping[str, str], flavors: Sequence[str]) -> Json:
    resources = [{"name": resource, "nominalQuota": quota} for resource, quota in quotas.items()]
    groups = []
    for index, flavor in enumerate(flavors):
        start = index * _RESOURCES_PER_GROUP
        in_group = resources[start : start + _RESOURCES_PER_GROUP]
        covered = [resource["name"] for resource in in_group]
        groups.append({"coveredResources": covered, "flavors": [{"name": flavor, "resources": in_group}]})
    # An empty selector admits every namespace, whereas an absent one admits none.
    return kinds.CLUSTER_QUEUE.manifest(name, None, {"namespaceSelector": {}, "resourceGroups": groups})


def _mapping_problem(snapshot: Snapshot, quotas: Quotas) -> ConditionResult | None:
    """Kueue admits no claim of a class that is not mapped, or that is mapped to a name with no GPU."""
    if not (Mode.DRA in snapshot.modes or snapshot.current_slices):
        return None
    config = snapshot.kueue_config
    config_map = f"Kueue's ConfigMap {snapshot.installation.kueue_config}"
    mapped = config.quota_names if config else {}
    fix = mappings.fix(mappings.advise(quotas.overlaps, mapped), mapped)
    advice = fix or mappings.TOO_MANY
    if not config or config.problem:
        cause = config.problem if config else "it does not exist"
        message = f"the quota may not be enforced: {config_map} cannot be read, because {cause}. {advice}"
        return ConditionResult("Unknown", "ConfigurationUnread", message)

    needed = mappings.needed(quotas.overlaps, mapped)
    unmapped = [name for name in needed if name not in mapped]
    without_quota = [name for name in needed if name in mapped and not quotas.totals.get(mapped[name])]
    if unmapped:
        reason = "ClassUnmapped"
        fault = f"does not count {join_truncated(unmapped, _MAX_NAMED)}"
    elif without_quota:
        reason = "ClassesOverlap"
        fault = (
            f"maps {join_truncated(without_quota, _MAX_NAMED)} to a name whose GPUs all count under another"
        )
    else:
        return None
    message = f"some claims are never admitted: {config_map} {fault}. {advice}"
    return ConditionResult("False", reason if fix else "TooManyClasses", message)


COMPONENT = Component("KueueReady", _KINDS, plan)
