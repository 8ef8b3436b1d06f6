"""The faults and warnings in a PhysicalGPU's status, as the controller and the plugin read them."""

from dataclasses import dataclass

from gpuyard.api.health import Action
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.domain.digest import digest
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.repair_advice import usual_action

_UNRESPONSIVE = (UnavailableReason.LOST, UnavailableReason.HUNG)


@dataclass(frozen=True)
class ReportedFault:
    id: str
    """It stays the same for as long as the fault lasts."""
    kind: str
    message: str
    since: float
    action: Action
    xid: int | None = None
    device: str | None = None
    evidence: str = ""
    origin: str | None = None
    """For a fault that has followed its card here, the `node/slot` in which it began."""


def reported_faults(status: Json) -> tuple[ReportedFault, ...]:
    """A GPU that is lost or hung says so only in a condition. That is returned as its last fault."""
    faults = list(map(_from_entry, status.get("faults", ())))
    for condition in status.get("conditions", ()):
        if condition["type"] == ConditionType.HEALTHY and condition.get("reason") in _UNRESPONSIVE:
            since = condition.get("lastTransitionTime", "")
            entry = {"kind": condition["reason"], "message": condition.get("message", ""), "since": since}
            faults.append(_from_entry(entry | {"id": digest(condition["reason"], since)[:8]}))
    return tuple(faults)


def reported_warnings(status: Json) -> tuple[ReportedFault, ...]:
    return tuple(map(_from_entry, status.get("warnings", ())))


def _from_entry(entry: Json) -> ReportedFault:
    """An agent of an earlier release gives no action, and one of a later release may give an unknown one."""
    kind = entry["kind"]
    action = next((action for action in Action if action == entry.get("action")), usual_action(kind))
    return ReportedFault(
        id=entry.get("id", ""),
        kind=kind,
        message=entry.get("message", ""),
        since=_seconds(entry.get("since", "")),
        action=action,
        xid=entry.get("xid"),
        device=entry.get("device"),
        evidence=entry.get("evidence", ""),
        origin=entry.get("origin"),
    )


def _seconds(timestamp: str) -> float:
    try:
        return parse_timestamp(timestamp)
    except ValueError:
        return 0
