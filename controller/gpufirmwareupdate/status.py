"""Computes a GPUFirmwareUpdate's status from the maintenance states of its nodes."""

from collections.abc import Sequence

from gpuyard.api.gpufirmwareupdate.crd import MAX_MESSAGES, FirmwareState, FirmwareStatus, NodeInfos
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.gpufirmwareupdate.update import FirmwareUpdate
from gpuyard.controller.maintenance.rollout import WaitReasons
from gpuyard.controller.maintenance.snapshot import FleetSnapshot

_MAX_MESSAGE = 1024


def firmware_status(
    update: FirmwareUpdate, state: FirmwareState, messages: Sequence[str] = (), nodes: NodeInfos | None = None
) -> Json:
    status = FirmwareStatus.model_construct(
        state=state,
        revision=update.revision,
        messages=[message[:_MAX_MESSAGE] for message in messages[:MAX_MESSAGES]],
        node_infos=nodes or NodeInfos(),
    )
    return status.model_dump(mode="json", by_alias=True)


def progress_status(snapshot: FleetSnapshot, update: FirmwareUpdate, waiting: WaitReasons) -> Json:
    before = update.status.node_infos
    pending: list[str] = []
    draining: list[str] = []
    updating: list[str] = []
    completed: list[str] = []
    failed: list[str] = []
    messages: list[str] = []
    pending_messages: list[str] = []
    for name in before.all_nodes:
        active = snapshot.active(name, update.owner)
        outcome = snapshot.state(name).outcome(update.owner, update.revision)
        if active:
            nodes = updating if active.step.reached(MaintenanceStep.ACTING) else draining
            nodes.append(name)
            if active.blocker:
                messages.append(f"{name}: {active.blocker}")
        elif outcome and outcome.failure:
            failed.append(name)
            messages.append(f"{name}: {outcome.failure}")
        elif outcome:
            completed.append(name)
        elif name in snapshot.nodes:
            pending.append(name)
            if (update.owner, name) in waiting:
                pending_messages.append(f"{name}: {waiting[update.owner, name]}")
        elif name in before.completed_nodes:  # The Node has gone, and has taken its outcome along.
            completed.append(name)
    infos = NodeInfos.model_construct(
        all_nodes=before.all_nodes,
        pending_nodes=pending,
        draining_nodes=draining,
        updating_nodes=updating,
        completed_nodes=completed,
        error_nodes=failed,
        jobs=[update.flash_job(name) for name in (*updating, *completed, *failed)],
    )
    return firmware_status(
        update, _next_state(update, infos), [*sorted(messages), *sorted(pending_messages)], infos
    )


def _next_state(update: FirmwareUpdate, nodes: NodeInfos) -> FirmwareState:
    """An update passes through a cleanup state before it ends, as one of the vendor's own operator does."""
    before = update.status.state
    is_under_way = bool(nodes.draining_nodes or nodes.updating_nodes)
    if nodes.error_nodes:
        is_cleaned_up = before is FirmwareState.ERROR_CLEANUP and not is_under_way
        return FirmwareState.ERROR if is_cleaned_up else FirmwareState.ERROR_CLEANUP
    if is_under_way:
        return FirmwareState.UPDATING if nodes.updating_nodes else FirmwareState.DRAINING
    if not nodes.pending_nodes:
        return FirmwareState.COMPLETED if before is FirmwareState.CLEANUP else FirmwareState.CLEANUP
    if update.spec.update_method == "canary" and len(nodes.completed_nodes) == 1:
        return FirmwareState.CANARY_DONE
    return FirmwareState.DRAINING
