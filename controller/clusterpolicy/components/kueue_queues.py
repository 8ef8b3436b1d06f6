"""Kueue's flavor and queues, which share the GPUs equally."""

from collections.abc import Mapping

from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE, Component, Plan
from gpuyard.controller.clusterpolicy.components.kueue_quotas import Quotas, gpu_quotas, shares
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.kueue import mappings
from gpuyard.controller.kueue.mappings import NEUTRAL_CLASS, TOO_MANY
from gpuyard.domain.text import join_truncated
from gpuyard.kube import kinds

_KINDS = (kinds.RESOURCE_FLAVOR, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE)
_FLAVORS = ("gpuyard", "gpuyard-2", "gpuyard-3", "gpuyard-4")
_GROUP = 64
_NAMED = 5


def plan(snapshot: Snapshot) -> Plan:
    queues = snapshot.spec.kueue.equal_resources
    if not snapshot.spec.enable_kueue:
        return Plan()
    if not snapshot.serves(*_KINDS):
        message = "Kueue 0.15 or later is not installed; the queues are made once it is"
        return Plan(condition=ConditionResult("False", "NotInstalled", message))
    if not queues:
        return Plan(
            condition=ConditionResult("False", "NoQueues", "spec.kueue.equalResources names no queue")
        )
    if snapshot.gpu_classes is None:
        return WAITING_FOR_CACHE
    quotas = gpu_quotas(snapshot)
    gpus = sum(quotas.totals.values())
    if not quotas.overlaps and not gpus:
        message = "no GPU is on offer, so the queues are left as they are"
        return Plan(condition=ConditionResult("False", "NoGPUs", message), frozen=True)
    trouble = _mapping_trouble(snapshot, quotas)
    if gpus < len(queues):
        message = f"{len(queues)} queues cannot share {gpus} GPUs, so they are left as they are"
        return Plan(
            condition=(not gpus and trouble) or ConditionResult("False", "TooFewGPUs", message), frozen=True
        )
    each = shares(snapshot, quotas.totals, len(queues))
    if (names := len(each[0])) > _GROUP * len(_FLAVORS):
        message = f"a queue cannot have {names} resources; narrow the filters of the GPUClasses"
        return Plan(condition=ConditionResult("False", "TooManyClasses", message), frozen=True)
    objects = [kinds.RESOURCE_FLAVOR.manifest(name, None, {}) for name in _FLAVORS[: -(-names // _GROUP)]]
    for queue, share in zip(queues, each, strict=True):
        objects.append(_cluster_queue(queue.name, share))
        leads_to = {"clusterQueue": queue.name}
        objects += [kinds.LOCAL_QUEUE.manifest(q.name, q.namespace, leads_to) for q in queue.local_queues]
    message = "the queues share " + ", ".join(f"{total} of {name}" for name, total in quotas.totals.items())
    if snapshot.kueue_config and mappings.has_quota_per_vendor(snapshot.kueue_config.quota_names):
        message += f". Each vendor has its own quota, so Kueue admits no claim of {NEUTRAL_CLASS}"
    if snapshot.extended_resources:
        message += ". Extended resources on DRA nodes need Kueue 0.19 or later"
    return Plan(objects, trouble or ConditionResult("True", "Applied", message))


def _cluster_queue(name: str, quotas: Mapping[str, str]) -> Json:
    # A group is bounded, and needs a flavor of its own.
    resources = [{"name": resource, "nominalQuota": quota} for resource, quota in quotas.items()]
    groups = [
        {"coveredResources": [own["name"] for own in some], "flavors": [{"name": flavor, "resources": some}]}
        for number, flavor in enumerate(_FLAVORS)
        if (some := resources[number * _GROUP :][:_GROUP])
    ]
    # An empty selector admits every namespace, and an absent one none.
    return kinds.CLUSTER_QUEUE.manifest(name, None, {"namespaceSelector": {}, "resourceGroups": groups})


def _mapping_trouble(snapshot: Snapshot, quotas: Quotas) -> ConditionResult | None:
    """Kueue admits no claim of a class that is not mapped, or whose name has no GPU."""
    if not (Mode.DRA in snapshot.modes or snapshot.current_slices):
        return None
    config, where = snapshot.kueue_config, snapshot.installation.kueue_config
    mapped = config.quota_names if config else {}
    advice = mappings.advise(quotas.overlaps, mapped)
    fix = mappings.fix(advice, mapped) or TOO_MANY
    if not config or config.problem:
        why = config.problem if config else "it does not exist"
        message = f"the quota may not be enforced: Kueue's ConfigMap {where} cannot be read, as {why}. {fix}"
        return ConditionResult("Unknown", "ConfigurationUnread", message)
    used = mappings.needed(quotas.overlaps, mapped)
    if missing := [name for name in used if name not in mapped]:
        reason, what = "ClassUnmapped", f"does not count {join_truncated(missing, _NAMED)}"
    elif empty := [name for name in used if not quotas.totals.get(mapped[name])]:
        reason = "ClassesOverlap"
        what = f"maps {join_truncated(empty, _NAMED)} to a name whose GPUs all count under another"
    else:
        return None
    message = f"some claims are never admitted: Kueue's ConfigMap {where} {what}. {fix}"
    return ConditionResult("False", "TooManyClasses" if fix == TOO_MANY else reason, message)


COMPONENT = Component("KueueReady", _KINDS, plan)
