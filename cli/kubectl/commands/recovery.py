"""`kubectl gpu recovery`: lists the events of GPURecoveryPlans, and approves them."""

import secrets
from typing import Annotated, NamedTuple

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpurecoveryplan.crd import EventState
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.command import DryRun, command, group
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Table, join_names
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import GPU_RECOVERY_PLAN
from gpuyard.kube.objects import GenericObject

app = group("List the failed GPUs that wait for a reset or new firmware, and approve that.")

# Consumed approvals are kept for audit, until a plan has more approvals than this.
_MAX_KEPT_APPROVALS = 200
_APPROVABLE_STATES = (EventState.WAITING_APPROVAL, EventState.FAILED, EventState.MISSING_FIRMWARE)
_COLUMNS: dict[str, Cell] = {
    "EVENT": "id",
    "PLAN": "plan",
    "NODE": "nodeName",
    "SLOT": "gpuBDF",
    "REASON": "reason",
    "TYPE": lambda event: event["recoveryType"]["type"],
    "STATE": "state",
    "RETRIES": "retryCount",
    "MESSAGE": "stateMessage",
}


class _PlanEvent(NamedTuple):
    plan: GenericObject
    event: Json


@command(app, "list")
async def list_events(session: Session) -> CommandResult:
    """List the GPUs that need recovery, and the progress of each."""
    events = [
        event | {"plan": plan["metadata"]["name"]}
        for plan, event in await _all_events(await session.client())
    ]
    parts: list[str | Table] = [Table(events, _COLUMNS)]
    if not events:
        parts.append("No GPURecoveryPlan has a GPU that needs recovery.")
    return CommandResult({"events": events}, parts)


@command(app)
async def approve(
    session: Session,
    event_id: Annotated[
        str, typer.Argument(metavar="EVENT", help="The event's ID from `recovery list`, or a unique prefix.")
    ],
    recovery_type: Annotated[
        str | None,
        typer.Option(
            "--type", help="Use this type of recovery in place of the suggested one.", metavar="TYPE"
        ),
    ] = None,
    comment: Annotated[
        str | None, typer.Option(help="Store this comment with the approval.", metavar="TEXT")
    ] = None,
    dry_run: DryRun = False,
) -> CommandResult:
    """Allow one attempt to recover a GPU.

    The controller then cordons the node. For a reset, it also evicts the pods that use that vendor's GPUs
    on the node.
    """
    client = await session.client()
    plan, event = await _find_event(client, event_id)
    if event["state"] not in _APPROVABLE_STATES:
        raise GpuyardError(f"{event['id']} is {event['state']}, and needs no approval")
    approval: Json = {"id": f"app-{secrets.token_hex(4)}", "eventId": event["id"]}
    if recovery_type:
        approval["override"] = {"recoveryType": recovery_type.lower()}
    if comment:
        approval["comment"] = comment

    plan_name = plan["metadata"]["name"]
    if not dry_run:
        patch = {
            "metadata": {"resourceVersion": plan["metadata"]["resourceVersion"]},
            "spec": {"approvals": [*_approvals_to_keep(plan, event["id"]), approval]},
        }
        await client.patch(GPU_RECOVERY_PLAN.path(name=plan_name), patch)
    verb = "would approve" if dry_run else "approved"
    action = recovery_type.lower() if recovery_type else event["recoveryType"]["suggestedType"]
    line = f"{verb} {event['id']}: {action} of {event['nodeName']}/{event['gpuBDF']}"
    return CommandResult({"plan": plan_name, "approval": approval, "dryRun": dry_run}, [line])


async def _all_events(client: Client) -> list[_PlanEvent]:
    return [
        _PlanEvent(plan, event)
        for plan in await list_required(client, GPU_RECOVERY_PLAN)
        for event in plan.get("status", {}).get("events", ())
    ]


async def _find_event(client: Client, event_id: str) -> _PlanEvent:
    prefix = event_id.strip().lower()
    matches = [match for match in await _all_events(client) if match.event["id"].startswith(prefix)]
    matches = [match for match in matches if match.event["id"] == event_id] or matches
    if not matches:
        raise GpuyardError(f"there is no event {event_id}; see `kubectl gpu recovery list`")
    if len(matches) > 1:
        ids = join_names(match.event["id"] for match in matches)
        raise GpuyardError(f"{event_id} matches more than one event: {ids}")
    return matches[0]


def _approvals_to_keep(plan: GenericObject, event_id: str) -> list[Json]:
    approvals = plan["spec"].get("approvals", [])
    excess = max(len(approvals) - _MAX_KEPT_APPROVALS, 0)
    oldest_consumed = [approval for approval in approvals if approval.get("consumed")][:excess]
    # An unused approval of the same event is replaced, because two would allow two attempts.
    replaced = [
        approval
        for approval in approvals
        if approval.get("eventId") == event_id and not approval.get("consumed")
    ]
    return [
        approval for approval in approvals if approval not in oldest_consumed and approval not in replaced
    ]
