"""Ranks cards by what is held against them, and gives the reasons."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.api.gpuhealthrecord.names import Blame, record_name
from gpuyard.api.gpuhealthrecord.status import HealthRecord
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import Phase
from gpuyard.cli.kubectl.commands.suspects.application_errors import CardError, card_name
from gpuyard.cli.kubectl.shared.output import Entry, counted
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpuRow
from gpuyard.domain.healthrecord.errors import error_name
from gpuyard.domain.healthrecord.incidents import counts_against_card
from gpuyard.domain.physicalgpu_status import without_unknowns
from gpuyard.domain.reported_faults import reported_faults, reported_warnings

ABSENT = "Absent"


@dataclass(frozen=True)
class Evidence:
    records: Mapping[str, HealthRecord]
    rows: Sequence[PhysicalGpuRow]
    statuses: Mapping[str, Json] = field(default_factory=dict)
    """The status of each PhysicalGPU that has a fault or a warning, by its name."""
    application_errors: Sequence[Entry] = ()
    suspect_cards: Mapping[CardError, int] = field(default_factory=dict)


def rank(evidence: Evidence) -> list[Json]:
    """Return the cards that anything is held against, the worst first."""
    rows: dict[str, list[PhysicalGpuRow]] = {}
    for gpu in evidence.rows:
        rows.setdefault(record_name(gpu.uuid, gpu.serial, gpu.node, gpu.slot), []).append(gpu)
    errors: dict[str, dict[str, int]] = {}
    for (name, error), workloads in sorted(evidence.suspect_cards.items()):
        errors.setdefault(name, {})[error] = workloads
    last_seen = {card_name(entry): entry for entry in reversed(evidence.application_errors)}
    troubled = {
        name for name, of_card in rows.items() if any(row.name in evidence.statuses for row in of_card)
    }

    suspects = []
    for name in sorted({*evidence.records, *errors, *troubled}):
        record = evidence.records.get(name)
        row = _current_row(rows.get(name, ()), record, evidence.statuses)
        status = evidence.statuses.get(row.name, {}) if row else {}
        findings = _findings(record, status, errors.get(name, {}))
        if findings["reasons"]:
            suspects.append(_identity(record, row, last_seen.get(name, {})) | findings)
    suspects.sort(key=_weight, reverse=True)
    return [{"rank": position, **suspect} for position, suspect in enumerate(suspects, 1)]


def _weight(suspect: Json) -> tuple[int, ...]:
    return (
        suspect["repeatOffender"],
        suspect["incidents"],
        len(suspect["applicationErrors"]),
        len(suspect["faults"]),
        len(suspect["warnings"]),
    )


def _current_row(
    rows: Sequence[PhysicalGpuRow], record: HealthRecord | None, statuses: Mapping[str, Json]
) -> PhysicalGpuRow | None:
    """The slot that a card has left may still show it."""
    place = (record.location.node, record.location.slot) if record else None
    return max(
        rows,
        key=lambda row: ((row.node, row.slot) == place, row.phase != Phase.LOST, row.name in statuses),
        default=None,
    )


def _identity(record: HealthRecord | None, row: PhysicalGpuRow | None, last_seen: Entry) -> Json:
    if row:
        state = "Cordoned" if row.cordoned and row.phase == Phase.READY else row.phase
        values = (row.serial, row.uuid, row.model, row.node, row.slot)
        known: Json = dict(zip(("serial", "uuid", "model", "node", "slot"), values, strict=True))
    elif record:
        state = ABSENT
        known = record.card.model_dump() | record.location.model_dump()
    else:
        state, known = ABSENT, dict(last_seen)
    identity = {key: known.get(key) or None for key in ("serial", "uuid", "model", "node", "slot")}
    return without_unknowns(identity | {"state": state})


def _findings(record: HealthRecord | None, status: Json, errors: Mapping[str, int]) -> Json:
    verdict = record.verdict if record else None
    faults = {fault.id: error_name(fault.kind, fault.xid) for fault in reported_faults(status)}
    for fault in record.faults if record else ():
        origin = f" from {fault.node}/{fault.slot}" if fault.moved else ""
        faults[fault.id] = error_name(fault.kind, fault.xid) + origin
    faults.pop(verdict.id if verdict else "", None)
    warnings = [error_name(warning.kind, warning.xid) for warning in reported_warnings(status)]

    reasons = [f"repeat offender: {verdict.message}"] if verdict else []
    if record:
        reasons += _incident_reasons(record)
    reasons += [f"{error} under {workloads} unrelated workloads" for error, workloads in errors.items()]
    if faults:
        reasons.append(f"open {'fault' if len(faults) == 1 else 'faults'}: {', '.join(faults.values())}")
    if warnings:
        reasons.append(f"{'warning' if len(warnings) == 1 else 'warnings'}: {', '.join(warnings)}")
    if reasons and record:
        reasons += _excuses(record)
    return {
        "repeatOffender": verdict is not None,
        "incidents": sum(map(counts_against_card, record.incidents)) if record else 0,
        "faults": list(faults.values()),
        "warnings": warnings,
        "applicationErrors": [{"error": error, "workloads": count} for error, count in errors.items()],
        "reasons": reasons,
    }


def _incident_reasons(record: HealthRecord) -> Iterator[str]:
    incidents = list(filter(counts_against_card, record.incidents))
    if incidents:
        errors = Counter(incident.errors[0] for incident in incidents).most_common()
        names = ", ".join(error if count == 1 else f"{error} {count} times" for error, count in errors)
        nodes = len({incident.node for incident in incidents})
        where = f" in {nodes} nodes" if nodes > 1 else ""
        yield f"{counted(len(incidents), 'incident')}{where} ({names})"


def _excuses(record: HealthRecord) -> Iterator[str]:
    for blame, culprit in ((Blame.WORKLOAD, "a workload"), (Blame.NODE, "its node")):
        if count := sum(incident.blame is blame for incident in record.incidents):
            yield f"not counted: {counted(count, 'incident')} blamed on {culprit}"
