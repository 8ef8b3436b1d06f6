"""A plan for one node, from its PhysicalGPUs and by the agent's own planner."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.cli.kubectl.shared import cluster
from gpuyard.cli.kubectl.shared.cluster import Placed
from gpuyard.cli.kubectl.shared.output import CommandResult, Table
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.partitions import names, planner
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.domain.partitions.planner import LayoutPhase, PartitionPlan, PartsInUse
from gpuyard.domain.pci import pci_order
from gpuyard.kube.claims import ClaimPodResolver, occupies_device
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD, RESOURCE_CLAIM
from gpuyard.vendors.registry import vendor_profiles

Users = Sequence[tuple[str, str]]
"""Pods, each with a device's name or the text of its annotation."""


async def make(
    client: Client, node: str, indexes: Sequence[int] | None, shape: DesiredLayout
) -> CommandResult:
    cards = sorted(await cluster.gpus(client, node), key=lambda placed: pci_order(placed.gpu.address))
    users = await _users(client, node)
    found = [
        {"index": index} | _plan(placed, shape, users)
        for vendor, dialect in vendor_profiles().items()
        if shape.technology in (None, dialect.upstream.partition_technology)
        for index, placed in enumerate(own for own in cards if own.gpu.vendor == vendor)
        if (placed.gpu.partitioning if indexes is None else index in indexes)
    ]
    if absent := sorted(set(indexes or ()) - {own["index"] for own in found}):
        raise GpuyardError(f"{node} has no such GPU at index {absent[0]}")
    if not found:
        raise GpuyardError(f"{node} has no GPU that can be partitioned that way")
    table = Table(found, {"index": "index", "slot": "slot", "step": "step", "plan": _steps}, shown=False)
    lines = (line for own in found for line in _lines(own))
    return CommandResult(
        {"gpus": found}, [table, *lines], any(own["step"] == LayoutPhase.IMPOSSIBLE for own in found)
    )


def _lines(own: Json) -> Iterator[str]:
    yield f"GPU {own['index']} ({own['slot']}): {own['step']}" + f", {own['message']}" * bool(own["message"])
    if own["mode"]:
        yield f"  turn MIG {own['mode']}" + ", which needs a reset or a reboot" * own["needsReset"]
    for verb in ("keep", "destroy", "create", "blocked"):
        yield from (f"  {verb:8}{p['profile']} at slice {p['start']}" for p in own[verb])
    if own["blockedBy"]:
        yield f"  held by {', '.join(own['blockedBy'])}"


def _steps(own: Json) -> str:
    return "; ".join(" ".join(line.split()) for line in list(_lines(own))[1:]) or str(own["message"])


def _plan(placed: Placed, shape: DesiredLayout, users: Users) -> Json:
    gpu, places = placed.gpu, placed.partitions_in_use
    plan = planner.plan(
        gpu, shape, PartsInUse(is_condition_true(placed.item, ConditionType.IN_USE) and not places, places)
    )
    if (
        not is_condition_true(placed.item, ConditionType.DRIVER_READY)
        or placed.item["status"].get("phase") == Phase.LOST
    ):
        plan = PartitionPlan(LayoutPhase.IMPOSSIBLE, "it does not answer")
    switch, marks = plan.change.enabled, _names(gpu, plan.blocked)
    uuids = [uuid for uuid in [p.uuid for p in plan.blocked] or [gpu.uuid] if uuid]
    pods = {
        pod for pod, text in users if names.base_name(text) in marks or any(uuid in text for uuid in uuids)
    }
    return placed.summary() | {
        "step": plan.phase.value,
        "message": plan.message,
        "mode": None if switch is None else "on" if switch else "off",
        "needsReset": switch is not None and not (gpu.partitioning and gpu.partitioning.switchable),
        "keep": _listed(plan.keep),
        "destroy": _listed([p for p in plan.change.destroy if p not in plan.blocked]),
        "create": _listed(plan.change.create),
        "blocked": _listed(plan.blocked),
        "blockedBy": sorted(pods) if plan.phase is LayoutPhase.BLOCKED else [],
    }


def _names(gpu: Gpu, blocked: Sequence[Partition]) -> set[str]:
    """Of the devices that are in the way."""
    name, functions = (
        vendor_profiles()[gpu.vendor].device_name,
        gpu.partitioning.functions if gpu.partitioning else (),
    )
    parts = [replace(gpu, partition=partition) for partition in blocked]
    parts = parts or [replace(gpu, pci=replace(gpu.pci, address=at)) for at in (gpu.address, *functions)]
    return {names.base_name(name(part)) for part in parts}


def _listed(partitions: Sequence[Partition]) -> list[Json]:
    return [{"profile": p.name, "start": p.start} for p in sorted(partitions, key=lambda p: p.start)]


async def _users(client: Client, node: str) -> Users:
    """As many as the caller may see."""
    found, users = [], ClaimPodResolver(client)
    with suppress(ApiError):
        for pod in await client.list_metadata(POD.path(), {"fieldSelector": f"spec.nodeName={node}"}):
            found.append(
                (f"{pod['namespace']}/{pod['name']}", pod.get("annotations", {}).get(DEVICES_ANNOTATION, ""))
            )
        for claim in await client.list_or_none(RESOURCE_CLAIM.path()) or ():
            status, namespace = claim.get("status", {}), claim["metadata"]["namespace"]
            for result in status.get("allocation", {}).get("devices", {}).get("results", ()):
                if result["pool"] == node and occupies_device(result):
                    found += [
                        (f"{namespace}/{name}", result["device"]) for name in await users.pod_names(claim)
                    ]
    return found
