"""Groups a card's faults into incidents, so that one failure counts once however often it is reported."""

from collections.abc import Collection, Sequence

from gpuyard.api.gpuhealthrecord.names import MAX_ERRORS, MAX_INCIDENTS, MAX_WORKLOADS, Blame
from gpuyard.api.gpuhealthrecord.status import HealthRecord, Incident, Workload
from gpuyard.domain.healthrecord.errors import REPEATING_ERRORS, error_name
from gpuyard.domain.healthrecord.observations import Observation
from gpuyard.domain.reported_faults import ReportedFault

DAY = 86400
RETENTION_SECONDS = 90 * DAY

# Both are NVSentinel's.
_GAP_SECONDS = 180
_REPEAT_SECONDS = 3 * 3600


def with_fault(
    incidents: Sequence[Incident], seen: Observation, fault: ReportedFault, since: float
) -> tuple[list[Incident], str]:
    """Add a new fault to the last incident or to one of its own. Also return that incident's ID."""
    error = error_name(fault.kind, fault.xid)
    if incidents and _continues(incidents[-1], seen, error, since):
        *earlier, last = incidents
        errors = list(dict.fromkeys([*last.errors, error]))[:MAX_ERRORS]
        return [*earlier, last.model_copy(update={"errors": errors, "end": None})], last.id
    if any(incident.id == fault.id for incident in incidents):
        return list(incidents), fault.id
    new = Incident(
        id=fault.id,
        errors=[error],
        start=since,
        node=seen.node,
        slot=seen.slot,
        node_gpus=seen.node_gpus,
        workloads=None if seen.workloads is None else list(seen.workloads[:MAX_WORKLOADS]),
    )
    kept = list(incidents)
    if len(kept) >= MAX_INCIDENTS:
        # A bad program must not push the incidents that count out of the list.
        kept.remove(min(kept, key=lambda incident: (incident.end is None, counts_against_card(incident))))
    return [*kept, new], new.id


def with_ends(incidents: Sequence[Incident], open_ids: Collection[str], now: float) -> list[Incident]:
    """End each incident that has no open fault left."""
    return [
        incident.model_copy(update={"end": max(int(now), incident.start)})
        if incident.end is None and incident.id not in open_ids
        else incident
        for incident in incidents
    ]


def with_workloads(record: HealthRecord, incident_id: str, workloads: Sequence[Workload]) -> HealthRecord:
    incidents = [
        incident.model_copy(update={"workloads": list(workloads[:MAX_WORKLOADS])})
        if incident.id == incident_id
        else incident
        for incident in record.incidents
    ]
    return record.model_copy(update={"incidents": incidents})


def without_old_incidents(record: HealthRecord, now: float) -> HealthRecord:
    """A card that is out of service keeps its whole record."""
    if record.faults or record.verdict:
        return record
    kept = [incident for incident in record.incidents if now - (incident.end or now) < RETENTION_SECONDS]
    return record if len(kept) == len(record.incidents) else record.model_copy(update={"incidents": kept})


def counts_against_card(incident: Incident) -> bool:
    return incident.blame is Blame.CARD and not incident.cleared


def is_blamed_on_workload(record: HealthRecord | None) -> bool:
    """Return whether the card's latest incident is held against a workload."""
    return bool(record and record.incidents and record.incidents[-1].blame is Blame.WORKLOAD)


def _continues(last: Incident, seen: Observation, error: str, since: float) -> bool:
    if (last.node, last.slot) != (seen.node, seen.slot):
        return False
    # A reset ends a fault for a moment even if it has cured nothing, so the gap is measured from the end.
    if last.end is None or since - last.end < _GAP_SECONDS:
        return True
    return error in REPEATING_ERRORS and error in last.errors and since - last.start < _REPEAT_SECONDS
