"""`kubectl gpu clear-faults`: asks the agent and the controller, by annotations, to forget faults."""

from typing import NamedTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpuhealthrecord.names import record_name
from gpuyard.api.gpuhealthrecord.status import HealthRecord
from gpuyard.api.health import CLEAR_FAULTS_ANNOTATION, FaultKind
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.gpu_target import (
    GpuFlags,
    ResolvedTarget,
    Timeout,
    gpu_list_result,
    resolve_target,
    wait_for_effect,
)
from gpuyard.cli.kubectl.shared.health_records import parse_records
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.domain.cordon import CordonTarget
from gpuyard.domain.physicalgpu_status import without_unknowns
from gpuyard.domain.reported_faults import reported_faults
from gpuyard.kube.client import ResourcePath
from gpuyard.kube.kinds import GPU_HEALTH_RECORD, PHYSICAL_GPU
from gpuyard.kube.objects import GenericObject

app = group()


class _Request(NamedTuple):
    """The faults to clear through one object's annotation."""

    path: ResourcePath[GenericObject]
    identity: Json
    faults: list[Json]
    subject: str
    actor: str
    """Who has to act on the annotation."""


@command(app, "clear-faults")
async def clear_faults(session: Session, flags: GpuFlags, timeout: Timeout = 30) -> CommandResult:
    """Clear a GPU's faults and warnings after it has been repaired, so that it counts as healthy again.

    That includes a fault that has followed the card, and the verdict that it is a repeat offender.
    """
    resolved = await resolve_target(session, flags)
    records = await _records_of(session, resolved)
    if not (resolved.gpus or records):
        raise GpuyardError("no node has that GPU")
    requests = list(map(_on_physical_gpu, resolved.gpus))
    requests += [_on_record(name, record, resolved.gpus) for name, record in records.items()]
    pending = [request for request in requests if request.faults]
    if not pending:
        for request in requests[: len(resolved.gpus) or None]:
            session.report(f"{request.subject} has no fault that a command can clear")
    # All are asked first, because the agent of a node that the card has left may never answer.
    for request in () if flags.dry_run else pending:
        annotations = {CLEAR_FAULTS_ANNOTATION: ",".join(sorted(fault["id"] for fault in request.faults))}
        await (await session.client()).patch(request.path, {"metadata": {"annotations": annotations}})
    cleared = []
    for request in pending:
        if timeout and not flags.dry_run:
            await _wait(session, request, timeout)
        for fault in request.faults:
            verb = "would clear" if flags.dry_run else "cleared"
            session.report(f"{verb} on {request.subject}: {fault['message']}")
            cleared.append(request.identity | fault)
    return gpu_list_result("cleared", cleared, dry_run=flags.dry_run)


async def _records_of(session: Session, resolved: ResolvedTarget) -> dict[str, HealthRecord]:
    """A cluster of an earlier release has no records, and a role of one may not list them."""
    client = await session.client()
    items = await if_allowed(client.list_or_none(GPU_HEALTH_RECORD.path())) or ()
    present = set(map(_record_name, resolved.gpus))
    return {
        name: record
        for name, record in parse_records(session, items).items()
        if name in present
        or resolved.target
        in (CordonTarget.by_serial(record.card.serial), CordonTarget.by_uuid(record.card.uuid))
    }


def _on_physical_gpu(physical: PhysicalGpu) -> _Request:
    faults = _held(physical.status)
    is_recorded = any("origin" in fault or fault["kind"] == FaultKind.REPEAT_OFFENDER for fault in faults)
    actor = f"{'the controller or ' if is_recorded else ''}the agent on {physical.node}"
    return _Request(PHYSICAL_GPU.path(name=physical.name), physical.identity(), faults, str(physical), actor)


def _on_record(name: str, record: HealthRecord, gpus: list[PhysicalGpu]) -> _Request:
    """Return the request for what the record holds against the card, and no PhysicalGPU shows."""
    showing = [physical for physical in gpus if _record_name(physical) == name]
    shown = {fault["id"] for physical in showing for fault in physical.status.get("faults", ())}
    # No command ends the silence of a card that is still in its slot.
    shown |= {
        fault.id for physical in showing if physical.gpu.on_bus for fault in reported_faults(physical.status)
    }
    keys = ("id", "kind", "xid", "message", "since")
    faults = [
        {key: fault[key] for key in keys if key in fault}
        for fault in _held(record.to_status())
        if fault["id"] not in shown
    ]
    card, location = record.card, record.location
    identity = {"node": location.node, "slot": location.slot, "serial": card.serial, "uuid": card.uuid}
    subject = f"the record of the card {card.serial or card.uuid or name}"
    return _Request(
        GPU_HEALTH_RECORD.path(name=name), without_unknowns(identity), faults, subject, "the controller"
    )


async def _wait(session: Session, request: _Request, seconds: float) -> None:
    client = await session.client()
    fault_ids = {fault["id"] for fault in request.faults}

    async def find_blocker() -> str | None:
        item = await client.get_or_none(request.path)
        if item and any(fault["id"] in fault_ids for fault in _held(item["status"])):
            return f"{request.actor} has not cleared the faults yet"
        return None

    await wait_for_effect(session, find_blocker, seconds)


def _held(status: Json) -> list[Json]:
    """Return the faults and warnings of a PhysicalGPU, or the verdict and the faults of a record."""
    return [*filter(None, [status.get("verdict")]), *status.get("faults", ()), *status.get("warnings", ())]


def _record_name(physical: PhysicalGpu) -> str:
    return record_name(physical.gpu.uuid, physical.gpu.serial, physical.node, physical.gpu.address)
