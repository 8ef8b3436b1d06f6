"""Keeps a record's location and open faults in step with what the agents report."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from gpuyard.api.gpuhealthrecord.status import MAX_MESSAGE, HealthRecord, Location, OpenFault
from gpuyard.api.health import MAX_EVIDENCE, MAX_FAULTS
from gpuyard.domain.healthrecord import incidents
from gpuyard.domain.healthrecord.observations import (
    Observation,
    is_identified,
    most_credible,
    without_shared_serials,
)

# The rest of a PhysicalGPU's list is left for the faults that begin in the card's new slot.
_MAX_OPEN_FAULTS = MAX_FAULTS // 2


def observe(
    records: Mapping[str, HealthRecord],
    observations: Iterable[Observation],
    now: float,
    clear_requests: Mapping[str, Collection[str]] | None = None,
) -> dict[str, HealthRecord]:
    """Return the records, by name, after these observations. `clear_requests` are the records' annotations.

    `observations` may leave out each GPU that has no fault and no record, and is in no record's slot.
    """
    by_name: dict[str, list[Observation]] = {}
    occupants: dict[tuple[str, str], str] = {}
    for seen in without_shared_serials(observations):
        by_name.setdefault(seen.name, []).append(seen)
        if seen.responds and is_identified(seen.card):
            occupants[seen.node, seen.slot] = seen.name

    updated = {}
    for name in records.keys() | by_name.keys():
        of_card = by_name.get(name, ())
        record = records.get(name)
        current = most_credible(of_card, record.location if record else None)
        # Otherwise one node could take another's GPU out of service, by reporting a fault under its UUID.
        takes_new_faults = len({seen.node for seen in of_card if seen.is_confirmed}) <= 1
        if record is None:
            if not (current and current.own_faults and takes_new_faults):
                continue
            record = HealthRecord(card=current.card, location=_location(current, now))
        if occupants.get((record.location.node, record.location.slot), name) != name:
            record = _after_leaving(record, record.location.model_copy(update={"replaced": True}))
        if current:
            record = _after_observation(record, current, now, takes_new_faults=takes_new_faults)
        elif not is_identified(record.card):
            record = _without(record, {fault.id for fault in record.faults}, now)
        requests = {fault_id for seen in of_card for fault_id in seen.clear_requests}
        updated[name] = _after_clearing(record, requests.union((clear_requests or {}).get(name, ())), now)
    return updated


def _after_observation(
    record: HealthRecord, seen: Observation, now: float, *, takes_new_faults: bool
) -> HealthRecord:
    if record.location.replaced or not seen.is_at(record.location):
        if not (seen.is_confirmed or seen.last_fault_at > record.location.since):
            return record
        record = _after_leaving(record, _location(seen, now))
    if seen.responds:
        if seen.card != record.card:
            record = record.model_copy(update={"card": seen.card})
        # Where a fault began, the agent decides when it ends. A card that is silent has not healed.
        reported = {fault.id for fault in seen.faults}
        healed = {fault.id for fault in record.faults if not (fault.moved or fault.id in reported)}
        record = _without(record, healed, now)
        passed = [fault.id for fault in record.faults if fault.moved and fault.id in seen.validated_faults]
        record = _cleared(record, passed, now)
    return _with_new_faults(record, seen, now) if takes_new_faults else record


def _with_new_faults(record: HealthRecord, seen: Observation, now: float) -> HealthRecord:
    for fault in seen.own_faults:
        known = {*record.cleared_faults, *(known.id for known in record.faults)}
        if fault.id in known or len(record.faults) >= _MAX_OPEN_FAULTS:
            continue
        since = min(fault.since or now, now)  # The node's clock may be ahead.
        all_incidents, incident_id = incidents.with_fault(record.incidents, seen, fault, since)
        opened = OpenFault(
            id=fault.id,
            kind=str(fault.kind),
            xid=fault.xid,
            message=fault.message[:MAX_MESSAGE],
            evidence=fault.evidence[:MAX_EVIDENCE],
            action=fault.action.value,
            since=since,
            node=seen.node,
            slot=seen.slot,
            incident=incident_id,
            follows=is_identified(record.card),
        )
        record = record.model_copy(update={"faults": [*record.faults, opened], "incidents": all_incidents})
    return record


def _after_leaving(record: HealthRecord, location: Location) -> HealthRecord:
    """The slot's agent forgets the card, so the record alone has its faults now, even if it is put back."""
    if not is_identified(record.card):
        return record
    faults = [fault.model_copy(update={"moved": True}) for fault in record.faults]
    return record.model_copy(update={"location": location, "faults": faults})


def _after_clearing(record: HealthRecord, requests: Collection[str], now: float) -> HealthRecord:
    record = _cleared(record, [fault.id for fault in record.faults if fault.id in requests], now)
    if record.verdict and record.verdict.id in requests:
        cleared = [incident.model_copy(update={"cleared": True}) for incident in record.incidents]
        record = record.model_copy(update={"verdict": None, "incidents": cleared})
    return record


def _cleared(record: HealthRecord, fault_ids: Sequence[str], now: float) -> HealthRecord:
    if not fault_ids:
        return record
    remembered = [*record.cleared_faults, *fault_ids][-MAX_FAULTS:]
    return _without(record, fault_ids, now).model_copy(update={"cleared_faults": remembered})


def _without(record: HealthRecord, fault_ids: Collection[str], now: float) -> HealthRecord:
    if not fault_ids:
        return record
    faults = [fault for fault in record.faults if fault.id not in fault_ids]
    ended = incidents.with_ends(record.incidents, {fault.incident for fault in faults}, now)
    return record.model_copy(update={"faults": faults, "incidents": ended})


def _location(seen: Observation, now: float) -> Location:
    return Location(node=seen.node, slot=seen.slot, since=now)
