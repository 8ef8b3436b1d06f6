"""`kubectl gpu remediation`: lists the GPUs that are being repaired, and lets a person decide about them."""

import secrets
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpuremediation.names import BREAKER_OPEN, CONDITION, RESUME_ANNOTATION, State
from gpuyard.api.history import REPORT_PATH
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.commands.report import render_report
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.command import DryRun, command, group
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Output, Table, join_names
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.domain.cordon import CordonTarget
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import CLUSTER_POLICY, GPU_REMEDIATION
from gpuyard.kube.objects import GenericObject

app = group("List the faulty GPUs that are being repaired, and approve, resume or end that.")

_Gpu = Annotated[
    str,
    typer.Argument(metavar="GPU", help="The GPU's NODE/SLOT, serial or UUID, or the remediation's name."),
]
_COLUMNS: dict[str, Cell] = {
    "GPU": lambda entry: _place(entry["gpu"]),
    "SERIAL": lambda entry: entry["gpu"].get("serial"),
    "STATE": "state",
    "STEP": "step",
    "REASON": "reason",
    "NAME": "name",
    "ATTEMPTS": lambda entry: ", ".join(
        f"{attempt['step']}: {attempt.get('outcome', 'open')}" for attempt in entry.get("attempts", ())
    ),
    "MESSAGE": "message",
}


@command(app, "list")
async def list_remediations(session: Session) -> CommandResult:
    """List the GPUs that are being repaired, or are marked."""
    client = await session.client()
    entries = sorted(
        map(_entry, await list_required(client, GPU_REMEDIATION)), key=lambda one: _place(one["gpu"])
    )
    parts: list[str | Table] = [Table(entries, _COLUMNS, wide_only=("NAME", "ATTEMPTS"))]
    if not entries:
        parts.append("No GPU has a remediation.")
    halted = await _halted_policy(client)
    cause = conditions_by_type(halted)[CONDITION]["message"] if halted else None
    if cause:
        parts.append(f"The circuit breaker is open: {cause}")
    return CommandResult({"remediations": entries, "circuitBreaker": cause}, parts)


@command(app)
async def approve(
    session: Session,
    gpu: _Gpu,
    step: Annotated[
        str | None,
        typer.Option(
            "--step", help="Fail unless this is the step that waits, such as Reset.", metavar="STEP"
        ),
    ] = None,
    dry_run: DryRun = False,
) -> CommandResult:
    """Allow the one step that waits, once. A step that could not run is tried again at once.

    A reset evicts the GPU's pods, and a reboot all of the node's pods.
    """
    client = await session.client()
    item = await _find(client, gpu)
    entry = _entry(item)
    place = _place(entry["gpu"])
    if not entry.get("stepId") or entry.get("state") == State.IN_PROGRESS:
        raise GpuyardError(
            f"{place} has no step to approve; it is {entry.get('state')}: {entry.get('message')}"
        )
    if step and step.strip().lower() != entry["step"].lower():
        raise GpuyardError(f"the step that waits for {place} is {entry['step']}, and not {step}")
    if not dry_run:
        await _patch_spec(client, item, {"approved": entry["stepId"]})
    line = f"{'would approve' if dry_run else 'approved'} the step {entry['step']} of {place}"
    return CommandResult({"name": entry["name"], "approved": entry["stepId"], "dryRun": dry_run}, [line])


@command(app)
async def release(session: Session, gpu: _Gpu, dry_run: DryRun = False) -> CommandResult:
    """End a GPU's remediation without a validation.

    This lifts its hold and its mark for replacement. A fault keeps it out of service until `clear-faults`.
    """
    client = await session.client()
    item = await _find(client, gpu)
    entry = _entry(item)
    place = _place(entry["gpu"])
    if entry.get("state") in (State.REPAIRED, State.RELEASED):
        raise GpuyardError(f"{place} is {entry['state']}, so there is nothing to release")
    if not dry_run:
        await _patch_spec(client, item, {"release": secrets.token_hex(4)})
    line = f"{'would release' if dry_run else 'released'} {place}; its faults, if any, stay"
    return CommandResult({"name": entry["name"], "dryRun": dry_run}, [line])


@command(app)
async def resume(session: Session, dry_run: DryRun = False) -> CommandResult:
    """Close the circuit breaker. Every faulty GPU is then repaired, within the disruption budget."""
    client = await session.client()
    policy = await _halted_policy(client)
    if not policy:
        return CommandResult({"resumed": False, "dryRun": dry_run}, ["The circuit breaker is not open."])
    if not dry_run:
        patch = {"metadata": {"annotations": {RESUME_ANNOTATION: "true"}}}
        await client.patch(CLUSTER_POLICY.path(name=policy["metadata"]["name"]), patch)
    line = f"{'would resume' if dry_run else 'resumed'} remediation"
    return CommandResult({"resumed": True, "dryRun": dry_run}, [line])


@command(app, queries_controller=True, output=Output.JSON)
async def report(session: Session, gpu: _Gpu) -> CommandResult:
    """Print a marked GPU's report for a warranty return (RMA).

    It has what was tried and the GPU's history. It names no pod, so it can be sent to the manufacturer.
    """
    entry = _entry(await _find(await session.client(), gpu))
    card = entry["gpu"]
    if "report" not in entry:
        raise GpuyardError(f"{_place(card)} is not marked for replacement; use `kubectl gpu report`")
    # An attempt's message may name the pods that were in its way.
    attempts = [
        {key: attempt.get(key) for key in ("step", "startedAt", "endedAt", "outcome")}
        for attempt in entry.get("attempts", ())
    ]
    remediation = entry["report"] | {"faults": entry.get("faults", []), "attempts": attempts}
    history = await session.query_controller(
        REPORT_PATH, gpu=card.get("uuid") or card.get("serial") or _place(card)
    )
    lines = [f"{_place(card)} was marked at {remediation['markedAt']}: {remediation['cause']}"]
    lines += [f"{attempt['startedAt']} {attempt['step']}: {attempt['outcome']}" for attempt in attempts]
    return CommandResult({"remediation": remediation, **history}, [*lines, *render_report(history).parts])


def _entry(item: GenericObject) -> Json:
    return {"name": item["metadata"]["name"], "gpu": item["spec"]["gpu"], **item.get("status", {})}


def _place(card: Json) -> str:
    return f"{card['node']}/{card['slot']}"


async def _find(client: Client, gpu: str) -> GenericObject:
    text = gpu.strip()
    node, _, slot = text.lower().partition("/")
    targets = {CordonTarget.by_serial(text), CordonTarget.by_uuid(text), CordonTarget.by_slot(node, slot)}

    def is_meant(entry: Json) -> bool:
        card = entry["gpu"]
        known = CordonTarget.all_for(card["node"], card["slot"], card.get("serial"), card.get("uuid"))
        return entry["name"] == text.lower() or not targets.isdisjoint(known)

    matches = [item for item in await list_required(client, GPU_REMEDIATION) if is_meant(_entry(item))]
    if not matches:
        raise GpuyardError(f"{text:.100} has no remediation; see `kubectl gpu remediation list`")
    if len(matches) > 1:
        names = join_names(item["metadata"]["name"] for item in matches)
        raise GpuyardError(f"{text} matches more than one remediation; give one of these names: {names}")
    return matches[0]


async def _patch_spec(client: Client, item: GenericObject, spec: Json) -> None:
    metadata = item["metadata"]
    # The UID keeps a decision from reaching a later remediation that has the same name.
    await client.patch(
        GPU_REMEDIATION.path(name=metadata["name"]), {"metadata": {"uid": metadata["uid"]}, "spec": spec}
    )


async def _halted_policy(client: Client) -> GenericObject | None:
    for policy in await list_required(client, CLUSTER_POLICY):
        if conditions_by_type(policy).get(CONDITION, {}).get("reason") == BREAKER_OPEN:
            return policy
    return None
