"""Tells from the errors of programs whether a card or a workload is the common factor."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from gpuyard.api.gpuhealthrecord.names import record_name
from gpuyard.api.health import FaultKind
from gpuyard.cli.kubectl.shared.output import Entry
from gpuyard.domain.healthrecord.errors import error_name, program_can_cause

UNRELATED_WORKLOADS = 3
"""A card is a suspect once this many workloads have had the same error on it."""

# The driver reports this for every program that it ends, whatever the reason.
_CLEANUP_XID = 45
# A CronJob names each of its Jobs after the minute at which it was due.
_SCHEDULED_RUN = re.compile(r"Job/(.+)-[0-9]{8}")


class WorkloadError(NamedTuple):
    namespace: str
    workload: str
    error: str


class CardError(NamedTuple):
    card: str
    """The name that the card's record has, or would have."""
    error: str


class ApplicationErrors(NamedTuple):
    suspect_cards: dict[CardError, int]
    """The number of workloads that had each error on the card."""
    blamed_workloads: dict[WorkloadError, int]
    """The number of cards on which the workload had each error."""


def card_name(entry: Entry) -> str:
    return record_name(entry.get("uuid"), entry.get("serial"), entry["node"], entry.get("slot", ""))


def weigh(entries: Iterable[Entry], workload_cards: int) -> ApplicationErrors:
    """A workload that has an error on `workload_cards` cards is no evidence against any of them."""
    cards: dict[WorkloadError, set[str]] = {}
    for entry in entries:
        xid = entry.get("xid")
        if "workload" in entry and xid != _CLEANUP_XID:
            error = entry["fault"] if xid is None else error_name(FaultKind.XID, xid)
            run = _SCHEDULED_RUN.fullmatch(entry["workload"])
            workload = f"CronJob/{run[1]}" if run else entry["workload"]
            cards.setdefault(WorkloadError(entry["namespace"], workload, error), set()).add(card_name(entry))

    blamed = {}
    workloads: dict[CardError, int] = {}
    for cause, names in cards.items():
        if len(names) >= workload_cards and program_can_cause(cause.error):
            blamed[cause] = len(names)
            continue
        for name in names:
            key = CardError(name, cause.error)
            workloads[key] = workloads.get(key, 0) + 1
    return ApplicationErrors(
        {key: count for key, count in workloads.items() if count >= UNRELATED_WORKLOADS}, blamed
    )
