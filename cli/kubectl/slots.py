"""`kubectl gpu node`: every slot of one node, and what to do about it."""

import re
from collections.abc import Iterator, Sequence

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.api.health import FaultKind
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MAINTENANCE_CONDITION, VALIDATED_CONDITION
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.cli.kubectl.shared import cluster
from gpuyard.cli.kubectl.shared.cluster import Placed
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table, counted
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.pci import pci_order
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import NODE

_RESET = "reset it or reboot"
# The gravest first.
_CURES: dict[str, str] = {
    FaultKind.ROW_REMAP_FAILURE: "replace it",
    FaultKind.SURVIVABILITY: "flash its firmware",
    **dict.fromkeys(("NotOnBus", UnavailableReason.LOST), "reboot; replace it if that recurs"),
    **dict.fromkeys((FaultKind.XID, FaultKind.RESET_REQUIRED, FaultKind.DOUBLE_BIT_ECC), _RESET),
    **dict.fromkeys((UnavailableReason.HUNG, FaultKind.WEDGED), _RESET),
    FaultKind.NVLINK_ERRORS: "check its links and switch",
    **dict.fromkeys((FaultKind.CORE_TEMPERATURE, FaultKind.MEMORY_TEMPERATURE), "check the cooling"),
    **dict.fromkeys((UnavailableReason.NO_DRIVER, UnavailableReason.DRIVER_UNUSABLE), "mend the driver"),
    UnavailableReason.FABRIC_NOT_READY: "check the fabric manager",
    UnavailableReason.DRIVER_HUNG: "reboot the node",
}
_WIDTH = 5
_COLUMNS: dict[str, Cell] = {
    "SLOT": "slot",
    "+MODEL": "model",
    "SERIAL": "serial",
    "+UUID": "uuid",
    "+DRIVER": "driver",
    "STATE": lambda own: (RedText if own["faults"] else str)(
        own["phase"] + ",cordoned" * bool(own["cordon"])
    ),
    "FIRST FAULT": lambda own: min((fault["since"] for fault in own["faults"]), default=None),
    "HOLDER": lambda own: ", ".join(own["holders"] or ["in use"] * own["inUse"]),
    "+PARTITIONS": "picture",
    "ACTION": "action",
}


async def node(session: Session, name: str) -> CommandResult:
    client = await session.client()
    cards = sorted(await cluster.gpus(client, name), key=lambda placed: pci_order(placed.gpu.address))
    if not (body := await client.get_or_none(NODE.path(name=name))):
        raise GpuyardError(f"there is no node {name}")
    if not cards:
        raise GpuyardError(f"{name} has no GPU that gpuyard knows; does its agent run there?")
    notes = list(_notes(body, cards[0]))
    try:
        told = await session.ask(history.HOLDS_PATH, node=name)
        holds = told["holds"]
        notes += [f"The holders may be out of date. {each['message']}" for each in told.get("incomplete", ())]
    except GpuyardError as error:
        holds, notes = [], [*notes, f"The holders cannot be named: {error}"]
    slots = [_slot(placed, [own for own in holds if own["slot"] == placed.gpu.address]) for placed in cards]
    models = [own["model"] or "unknown" for own in slots]
    head = ", ".join(f"{models.count(model)} x {model}" for model in dict.fromkeys(models))
    details = [f"{own['slot']}  {fault['message']}" for own in slots for fault in own["faults"]]
    details += [f"{own['slot']}  {own['cordon']}" for own in slots if own["cordon"]]
    if pictures := [f"{own['slot']}  {own['picture']}" for own in slots if own["picture"]]:
        details += [*pictures, "# is in use, and . is room for another partition"]
    parts = [
        f"{name}: {counted(len(slots), 'GPU')}; {head}",
        *notes,
        Table(slots, _COLUMNS),
        *[""] * bool(details),
    ]
    bad = any(own["faults"] for own in slots) or not is_condition_true(body, "Ready")
    return CommandResult({"node": name, "notes": notes, "slots": slots}, [*parts, *details], bad)  # type: ignore[list-item]


def picture(placed: Placed, devices: Sequence[str]) -> str | None:
    """A memory slice is as wide as `[1g#]`. `devices` are those that pods have."""
    if not ((parts := placed.gpu.partitioning) and parts.enabled):
        return None
    if parts.functions:
        marks = (
            "#" if any(re.sub("[:.]", "-", at) in own for own in devices) else " " for at in parts.functions
        )
        return "".join(f"[vf{mark}]" for mark in marks)
    count = max((start + profile.size for profile in parts.profiles for start in profile.starts), default=0)
    cells, used = [".".center(_WIDTH)] * count, placed.partitions_in_use
    for own in parts.partitions:
        room = own.profile.size * _WIDTH - 2
        label = own.profile.name if len(own.profile.name) < room else own.profile.name.partition(".")[0]
        box = f"[{label.ljust(room, '#' if own.key in used else ' ')}]"
        cells[own.start : own.start + own.profile.size] = [box, *[""] * (own.profile.size - 1)]
    return "".join(cells).rstrip()


def _notes(body: Json, card: Placed) -> Iterator[str]:
    found = conditions_by_type(body)
    if not is_condition_true(body, "Ready"):
        yield "The node is not ready, so all of this may be stale."
    if work := found.get(MAINTENANCE_CONDITION):
        yield f"In maintenance, {work['reason']}: {work['message']}"
    elif body["spec"].get("unschedulable"):
        yield "The node is cordoned."
    if found.get(VALIDATED_CONDITION, {}).get("status") == "False":
        yield from (own for own in found[VALIDATED_CONDITION]["message"].splitlines() if " failed: " in own)
    yield from (own["message"] for own in card.item["status"]["nodeInfo"].get("notices", ()))


def _slot(placed: Placed, holds: Sequence[Json]) -> Json:
    gpu, status, found = placed.gpu, placed.item["status"], conditions_by_type(placed.item)
    faults = [{key: own[key] for key in ("kind", "message", "since")} for own in status.get("faults", ())]
    if status.get("phase") in (Phase.FAILED, Phase.LOST, Phase.PENDING, Phase.INITIALIZING):
        checks = (
            found.get(own, {})
            for own in (ConditionType.PRESENT, ConditionType.HEALTHY, ConditionType.DRIVER_READY)
        )
        faults += [
            {"kind": own["reason"], "message": own["message"], "since": own["lastTransitionTime"]}
            for own in [own for own in checks if own.get("status") == "False"][:1]
            if all(own["reason"] != fault["kind"] for fault in faults)
        ]
    in_use, cordoned = (
        is_condition_true(placed.item, ConditionType.IN_USE),
        is_condition_true(placed.item, ConditionType.CORDONED),
    )
    cure = next((own for kind, own in _CURES.items() if any(fault["kind"] == kind for fault in faults)), None)
    return {
        "slot": gpu.address,
        "model": gpu.product_name,
        "serial": gpu.serial,
        "uuid": gpu.uuid,
        "driver": gpu.driver_version,
        "phase": status.get("phase", Phase.PENDING),
        "faults": faults,
        "cordon": found[ConditionType.CORDONED]["message"] if cordoned else None,
        "inUse": in_use,
        "holders": sorted({own["pod"] for own in holds}),
        "picture": picture(placed, [own.get("device", "") for own in holds]),
        "action": f"{'drain it, then ' * in_use}{cure}"
        if cure
        else "uncordon it when done"
        if cordoned
        else None,
    }
