"""What `kubectl gpu recovery` does."""

import secrets

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpurecoveryplan.crd import EventState
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared import cluster
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Table, some
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import GPU_RECOVERY_PLAN

# Used ones are kept for audit, as long as there is room.
_KEPT = 200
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


async def events(client: Client) -> CommandResult:
    found = [event | {"plan": plan["metadata"]["name"]} for plan, event in await _events(client)]
    return CommandResult(
        {"events": found}, [Table(found, _COLUMNS), *["No plan has a GPU that needs recovery."] * (not found)]
    )


async def approve(client: Client, name: str, more: Json, *, dry_run: bool) -> CommandResult:
    starting = [
        (plan, event) for plan, event in await _events(client) if event["id"].startswith(name.strip().lower())
    ]
    found = [own for own in starting if own[1]["id"] == name] or starting
    if len(found) != 1:
        ids = some(event["id"] for _, event in found)
        raise GpuyardError(
            f"{name} is the start of several events: {ids}" if found else f"there is no event {name}"
        )
    ((plan, event),) = found
    if event["state"] not in (EventState.WAITING_APPROVAL, EventState.FAILED, EventState.MISSING_FIRMWARE):
        raise GpuyardError(f"{event['id']} is {event['state']}, and needs no approval")
    stored = plan["spec"].get("approvals", [])
    spent = [own for own in stored if own.get("consumed")][: max(len(stored) - _KEPT, 0)]
    # A second one would allow a second attempt.
    kept = [
        own
        for own in stored
        if own not in spent and (own.get("consumed") or own.get("eventId") != event["id"])
    ]
    approval = {"id": f"app-{secrets.token_hex(4)}", "eventId": event["id"], **more}
    if not dry_run:
        metadata = {"resourceVersion": plan["metadata"]["resourceVersion"]}
        await client.patch(
            GPU_RECOVERY_PLAN.path(name=plan["metadata"]["name"]),
            {"metadata": metadata, "spec": {"approvals": [*kept, approval]}},
        )
    type_ = more.get("override", {}).get("recoveryType", event["recoveryType"]["suggestedType"])
    verb = "would approve" if dry_run else "approved"
    line = f"{verb} {event['id']}: {type_} of {event['nodeName']}/{event['gpuBDF']}"
    return CommandResult({"plan": plan["metadata"]["name"], "approval": approval, "dryRun": dry_run}, [line])


async def _events(client: Client) -> list[tuple[Json, Json]]:
    return [
        (plan, event)
        for plan in await cluster.list_required(client, GPU_RECOVERY_PLAN)
        for event in plan.get("status", {}).get("events", ())
    ]
