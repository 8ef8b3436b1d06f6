"""Finds the incidents that a workload or a node has caused, which count against no card."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpuyard.api.gpuhealthrecord.names import Blame
from gpuyard.api.gpuhealthrecord.status import HealthRecord, Incident
from gpuyard.domain.digest import digest
from gpuyard.domain.healthrecord.errors import node_can_cause, program_can_cause
from gpuyard.domain.healthrecord.incidents import DAY
from gpuyard.domain.healthrecord.observations import is_identified

_AT_ONCE_SECONDS = 60
# A job on thousands of GPUs meets a few bad cards every day, through no fault of its own.
_LEAST_SHARE_OF_WORKLOAD = 0.01

_IncidentKey = tuple[str, str]
"""The name of a record, and the ID of one of its incidents."""


class _Occurrence(NamedTuple):
    start: float
    card: str
    incident_id: str
    cards_needed: int


def workload_digest(namespace: str, workload: str) -> str:
    """`workload` is `Kind/name`, so a job that is submitted again under its name is the same workload."""
    return digest(namespace, workload)


def assign_blame(records: Mapping[str, HealthRecord], workload_cards: int) -> dict[str, HealthRecord]:
    """Return the records with the blame for each incident, which later incidents of other cards can shift."""
    by_node: dict[str, list[_Occurrence]] = {}
    by_workload: dict[tuple[str, str], list[_Occurrence]] = {}
    for name, record in records.items():
        for incident in record.incidents:
            if all(map(node_can_cause, incident.errors)):
                most = max(incident.node_gpus // 2 + 1, 2)
                by_node.setdefault(incident.node, []).append(
                    _Occurrence(incident.start, name, incident.id, most)
                )
            if all(map(program_can_cause, incident.errors)):
                for workload in incident.workloads or ():
                    many = max(workload_cards, math.ceil(workload.gpus * _LEAST_SHARE_OF_WORKLOAD))
                    occurrence = _Occurrence(incident.start, name, incident.id, many)
                    by_workload.setdefault((workload.digest, incident.errors[0]), []).append(occurrence)

    node_wide = {key for group in by_node.values() for key in _on_enough_cards(group, _AT_ONCE_SECONDS)}
    workloads = {
        key: workload
        for (workload, _), group in sorted(by_workload.items())
        for key in _on_enough_cards(group, DAY)
    }
    return {name: _with_blame(name, record, node_wide, workloads) for name, record in records.items()}


def blamed_incidents(records: Iterable[HealthRecord]) -> dict[tuple[str, str], list[Incident]]:
    """Return the incidents that are blamed on workloads, by the workload's digest and the error."""
    groups: dict[tuple[str, str], list[Incident]] = {}
    for record in records:
        for incident in record.incidents:
            if incident.blamed_workload:
                groups.setdefault((incident.blamed_workload, incident.errors[0]), []).append(incident)
    return groups


def _on_enough_cards(occurrences: Iterable[_Occurrence], seconds: float) -> Iterator[_IncidentKey]:
    """Yield the incidents of each period of this length in which enough different cards had one."""
    ordered = sorted(occurrences)
    cards = Counter[str]()
    first = yielded = 0
    for position, last in enumerate(ordered):
        cards[last.card] += 1
        while last.start - ordered[first].start > seconds:
            cards[ordered[first].card] -= 1
            if not cards[ordered[first].card]:
                del cards[ordered[first].card]
            first += 1
        if len(cards) >= last.cards_needed:
            yield from ((one.card, one.incident_id) for one in ordered[max(first, yielded) : position + 1])
            yielded = position + 1


def _with_blame(
    name: str, record: HealthRecord, node_wide: set[_IncidentKey], workloads: Mapping[_IncidentKey, str]
) -> HealthRecord:
    incidents = []
    of_the_node = set()
    for incident in record.incidents:
        # Blame outlasts the other cards' records, but not an error that only the card can have caused.
        key = name, incident.id
        if key in node_wide or (incident.blame is Blame.NODE and all(map(node_can_cause, incident.errors))):
            of_the_node.add(incident.id)
        workload = incident.blamed_workload or workloads.get(key)
        if workload and all(map(program_can_cause, incident.errors)):
            incidents.append(_blamed(incident, Blame.WORKLOAD, workload))
        else:
            incidents.append(
                _blamed(incident, Blame.NODE if incident.id in of_the_node else Blame.CARD, None)
            )

    faults = []
    for fault in record.faults:
        follows = is_identified(record.card) and fault.incident not in of_the_node
        faults.append(fault if follows == fault.follows else fault.model_copy(update={"follows": follows}))
    if (incidents, faults) == (record.incidents, record.faults):
        return record
    return record.model_copy(update={"incidents": incidents, "faults": faults})


def _blamed(incident: Incident, blame: Blame, workload: str | None) -> Incident:
    if (incident.blame, incident.blamed_workload) == (blame, workload):
        return incident
    return incident.model_copy(update={"blame": blame, "blamed_workload": workload})
