"""Decides which cards are repeat offenders, and which records are no longer needed."""

from collections.abc import Mapping, Sequence

from gpuyard.api.clusterpolicy.repeat_offenders import RepeatOffenders
from gpuyard.api.gpuhealthrecord.status import HealthRecord, Incident, Verdict
from gpuyard.api.health import FaultKind
from gpuyard.domain.digest import digest
from gpuyard.domain.healthrecord.blame import assign_blame
from gpuyard.domain.healthrecord.incidents import DAY, counts_against_card, without_old_incidents
from gpuyard.domain.healthrecord.observations import is_identified

WORKLOAD_WAIT_SECONDS = 120
"""An incident whose workloads are still unknown counts against the card once it is this old."""


def judge(
    records: Mapping[str, HealthRecord], settings: RepeatOffenders, now: float
) -> dict[str, HealthRecord]:
    """Return the records with their blame and verdicts. Those that are to be deleted are left out."""
    judged = {}
    for name, blamed in assign_blame(records, settings.workload_cards).items():
        record = _with_verdict(name, without_old_incidents(blamed, now), settings, now)
        if record.incidents:
            judged[name] = record
    return judged


def keeps_card_out(record: HealthRecord) -> bool:
    return bool(record.verdict) or any(fault.follows for fault in record.faults)


def _with_verdict(name: str, record: HealthRecord, settings: RepeatOffenders, now: float) -> HealthRecord:
    """A verdict does not expire, because any period in the record can earn it, and not only the latest."""
    counted = [
        incident
        for incident in record.incidents
        if counts_against_card(incident)
        and (
            record.verdict or incident.workloads is not None or now - incident.start >= WORKLOAD_WAIT_SECONDS
        )
    ]
    # A card that is known only by its slot may have been replaced between its incidents.
    reason = _reason(counted, settings) if settings.enabled and is_identified(record.card) else None
    if bool(reason) == bool(record.verdict):
        return record
    verdict = None
    if reason:
        verdict_id = digest(name, now, [incident.id for incident in counted])[:8]
        verdict = Verdict(id=verdict_id, kind=FaultKind.REPEAT_OFFENDER.value, message=reason, since=now)
    return record.model_copy(update={"verdict": verdict})


def _reason(counted: Sequence[Incident], settings: RepeatOffenders) -> str | None:
    if len(counted) < min(settings.same_error_incidents, settings.any_error_incidents):
        return None
    for error in dict.fromkeys(error for incident in counted for error in incident.errors):
        alike = [incident for incident in counted if error in incident.errors]
        if _occur_within(alike, settings.same_error_incidents, settings.same_error_days):
            period = _days(settings.same_error_days)
            return f"it has had {settings.same_error_incidents} incidents with {error} within {period}"
    if _occur_within(counted, settings.any_error_incidents, settings.any_error_days):
        return f"it has had {settings.any_error_incidents} incidents within {_days(settings.any_error_days)}"
    return None


def _occur_within(incidents: Sequence[Incident], count: int, days: int) -> bool:
    starts = sorted(incident.start for incident in incidents)
    return any(last - first <= days * DAY for first, last in zip(starts, starts[count - 1 :], strict=False))


def _days(count: int) -> str:
    return "a day" if count == 1 else f"{count} days"
