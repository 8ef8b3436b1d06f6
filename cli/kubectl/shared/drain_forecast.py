"""Predicts which pods a drain would evict, and which would block it. It only reads."""

from collections import Counter
from collections.abc import Collection, Sequence
from enum import StrEnum

from gpuyard.api import history
from gpuyard.api.health import CORDONED_TAINT
from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL, VALIDATION_PART
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.drain_blockers import budget_refusal, budgets_of
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube.claims import claim_names
from gpuyard.kube.client import Client
from gpuyard.kube.consumers import ClaimAllocation, DeviceKey
from gpuyard.kube.kinds import POD, POD_DISRUPTION_BUDGET, RESOURCE_CLAIM, is_terminating
from gpuyard.kube.objects import Pod
from gpuyard.kube.pods import eviction_blocker, missing_eviction_settings


class Outcome(StrEnum):
    EVICTED = "evicted"
    BLOCKS = "blocks"
    SPARED = "spared"


async def forecast(
    session: Session, gpus: Sequence[PhysicalGpu], *, force: bool, delete_empty_dir: bool
) -> list[Json]:
    """Return an entry for each pod of the GPUs, in the order in which the controller would evict them."""
    client = await session.client()
    entries: list[Json] = []
    evictions: Counter[str] = Counter()
    for name, devices in sorted((await _devices_by_pod(session, gpus)).items()):
        namespace, _, pod_name = name.partition("/")
        pod = await client.get_or_none(POD.path(namespace, pod_name))
        if not pod or is_terminating(pod) or pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
            continue
        why: str | None
        if await _tolerates_cordon(client, pod, devices):
            why = "its claim tolerates the cordon"
            entries.append({"pod": name, "outcome": Outcome.SPARED, "why": why, "needs": []})
            continue
        if pod["metadata"].get("labels", {}).get(PART_LABEL) == VALIDATION_PART:
            why = "it is a validation pod, which is waited for"
            entries.append({"pod": name, "outcome": Outcome.BLOCKS, "why": why, "needs": []})
            continue
        budgets = await if_allowed(client.list_or_none(POD_DISRUPTION_BUDGET.path(namespace))) or ()
        why = eviction_blocker(pod, force=force, delete_empty_dir=delete_empty_dir)
        why = why or budget_refusal(pod, budgets, evictions)
        if not why:
            evictions.update(budget["metadata"]["uid"] for budget in budgets_of(pod, budgets))
        needs = missing_eviction_settings(pod, force=force, delete_empty_dir=delete_empty_dir)
        outcome = Outcome.BLOCKS if why else Outcome.EVICTED
        entries.append({"pod": name, "outcome": outcome, "why": why, "needs": needs})
    return entries


async def _devices_by_pod(session: Session, gpus: Sequence[PhysicalGpu]) -> dict[str, set[DeviceKey]]:
    """The controller knows the pods of device plugins too."""
    devices: dict[str, set[DeviceKey]] = {}
    for node in sorted({physical.node for physical in gpus}):
        slots = {physical.gpu.address for physical in gpus if physical.node == node}
        answer = await session.query_controller(history.HOLDS_PATH, node=node)
        for gap in answer.get("incomplete", ()):
            session.warn(f"the list of pods may be out of date. {gap['message']}")
        for allocation in answer["holds"]:
            if allocation["slot"] in slots:
                device = allocation.get("resource", ""), node, allocation.get("device", "")
                devices.setdefault(allocation["pod"], set()).add(device)
    return devices


async def _tolerates_cordon(client: Client, pod: Pod, devices: Collection[DeviceKey]) -> bool:
    """Return whether the pod's claims tolerate the cordon's taint on every one of `devices`."""
    tolerated: set[DeviceKey] = set()
    for name in claim_names(pod):
        claim = await if_allowed(client.get_or_none(RESOURCE_CLAIM.path(pod["metadata"]["namespace"], name)))
        if claim:
            claimed = ClaimAllocation.from_object(claim).devices
            tolerated.update(device for device, keys in claimed.items() if keys & {"", CORDONED_TAINT})
    return tolerated.issuperset(devices)
