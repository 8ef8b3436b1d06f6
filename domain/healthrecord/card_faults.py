"""Turns a GPUHealthRecord into the faults that its card shows. The agent reads it without pydantic."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gpuyard.api.health import Action, FaultKind
from gpuyard.api.json_types import Json
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.domain.health import CardFault, HealthFault


class RecordedCard(NamedTuple):
    name: str
    gpu_id: str
    """The card's UUID, or else its serial."""
    faults: tuple[CardFault, ...]


def recorded_card(record: Mapping[str, Any]) -> RecordedCard | None:
    """Return None for a record that keeps no card out of service."""
    status = record.get("status", {})
    card = status.get("card", {})
    gpu_id = card.get("uuid") or card.get("serial")
    faults = [_followed(fault) for fault in status.get("faults", ()) if fault.get("follows", True)]
    if "verdict" in status:
        faults.insert(0, _repeat_offender(status["verdict"]))
    return RecordedCard(record["metadata"]["name"], gpu_id, tuple(faults)) if gpu_id and faults else None


def by_gpu_id(cards: Iterable[RecordedCard]) -> dict[str, tuple[CardFault, ...]]:
    return {card.gpu_id: card.faults for card in cards}


def _followed(entry: Json) -> CardFault:
    origin = f"{entry['node']}/{entry['slot']}"
    fault = HealthFault(
        id=entry["id"],
        # `Lost` and `Hung` would say that the card does not respond now.
        kind=next((kind for kind in FaultKind if kind == entry["kind"]), FaultKind.PREVIOUS_FAULT),
        message=f"in {origin}, {entry['message']}",
        since=parse_timestamp(entry["since"]),
        epoch="",
        xid=entry.get("xid"),
        action=Action.REPLACE if entry["action"] == Action.REPLACE else Action.VALIDATE,
        evidence=entry.get("evidence", ""),
        origin=origin,
    )
    return (
        CardFault(fault, None, None) if entry.get("moved") else CardFault(fault, entry["node"], entry["slot"])
    )


def _repeat_offender(verdict: Json) -> CardFault:
    fault = HealthFault(
        id=verdict["id"],
        kind=FaultKind.REPEAT_OFFENDER,
        message=verdict["message"],
        since=parse_timestamp(verdict["since"]),
        epoch="",
        action=Action.REPLACE,
    )
    return CardFault(fault, None, None)
