"""Answers who had how many GPU-hours, and which allocated GPUs are idle.

The queries read one node at a time, so that their memory does not grow with the fleet.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import HOUR, SILENCE_SECONDS, EntryKind
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.tables import RETIRED, clusters, sources, spans
from gpuyard.inventory.history.time_shares import SLACK_SECONDS, UsageState, divide_slot_time
from gpuyard.inventory.history.timeline import HistoryEntry
from gpuyard.inventory.serial_records import rfc3339

Consumer = tuple[str, str]
"""A GPU's PCI address, and a pod that uses the GPU."""

_SLOT_KINDS = (EntryKind.PLACEMENT, EntryKind.HOLD, EntryKind.FAULT, EntryKind.CORDON)
# A GPU can be called idle if no more than this share of the period was unmeasured, not counting the last
# few minutes, which the agent may not have written yet.
_MAX_UNMEASURED_RATIO = 0.1
_UNWRITTEN_SECONDS = 300


@dataclass
class _Seconds:
    total: float = 0
    measured: float = 0
    """The part of the total for which the GPU's utilization was measured."""
    busy: float = 0


class _BusyTime(NamedTuple):
    """One consumer's sums from one entry of the kind `busy`, which covers at most an hour."""

    consumer: Consumer
    measured: float
    busy: float
    overlap: float
    """The share of the entry's time that lies in the period that was asked for."""


@dataclass(frozen=True)
class _NodeHistory:
    db: Connection
    cluster: str
    cluster_name: str
    name: str
    silent_since: float | None
    """When the node's journal was last read, if that is too long ago to assume that nothing has changed."""

    def entries(self, kind: EntryKind, since: float, until: float) -> list[HistoryEntry]:
        """Return the entries that started before `until` and had not ended before `since`."""
        not_over: ColumnElement[bool] = spans.c.ended.is_(None) | (spans.c.ended >= since)
        if kind is EntryKind.BUSY:  # These last an hour at most, and the bound lets the query use its index.
            not_over &= spans.c.started >= since - HOUR
        columns = (spans.c[name] for name in ("cluster", "node", "kind", "started", "ended", "data"))
        query = select(*columns).where(
            spans.c.kind == kind.value,
            spans.c.node == self.name,
            spans.c.cluster == self.cluster,
            spans.c.started < until,
            not_over,
        )
        return [HistoryEntry(*row) for row in self.db.execute(query)]

    def busy_times(self, since: float, until: float) -> Iterator[_BusyTime]:
        for entry in self.entries(EntryKind.BUSY, since, until):
            ended = entry.ended or entry.started
            length = ended - entry.started
            overlap = max(min(ended, until) - max(entry.started, since), 0) / length if length else 1
            for slot, pod, measured, busy in entry.data.get("tallies", ()):
                yield _BusyTime((slot, pod), measured, busy, overlap)


def gpu_hours(database: Database, since: float, until: float, by: Sequence[str], now: float) -> Json:
    """Sum the GPU-hours by state and by the names in `by`, which are from `api.history.GROUPS`."""
    until = min(until, now)
    sums: dict[tuple[str, ...], _Seconds] = defaultdict(_Seconds)
    with database.transaction(write=False) as db:
        for node in _nodes(db, now):
            for names, seconds in _node_seconds(node, since, until):
                group = sums[tuple(names.get(key, "") for key in ("state", *by))]
                group.total += seconds.total
                group.measured += seconds.measured
                group.busy += seconds.busy

    def by_state_then_size(key: tuple[str, ...]) -> tuple[int, float]:
        return list(UsageState).index(UsageState(key[0])), -sums[key].total

    rows: list[Json] = []
    for key in sorted(sums, key=by_state_then_size):
        seconds = sums[key]
        row: Json = {**dict(zip(("state", *by), key, strict=True)), "hours": seconds.total / HOUR}
        if row["state"] == UsageState.ALLOCATED:
            row["busyHours"] = seconds.busy / HOUR if seconds.measured else None
            row["unmeasuredHours"] = max(seconds.total - seconds.measured, 0) / HOUR
        rows.append(row)
    totals = {state.value: sum(row["hours"] for row in rows if row["state"] == state) for state in UsageState}
    totals["fleet"] = sum(totals.values())
    return {"since": rfc3339(since), "until": rfc3339(until), "hours": totals, "rows": rows}


def idle_gpus(database: Database, seconds: float, below: float, now: float) -> Json:
    """List the GPUs that one pod has had for the last `seconds`, and that were busy less than `below` of it.

    A GPU with too few measurements is listed as unknown, unless those alone show that it was busy.
    """
    with database.transaction(write=False) as db:
        gpus = [gpu for node in _nodes(db, now) for gpu in _idle_on_node(node, seconds, below, now)]
    return {"since": rfc3339(now - seconds), "gpus": sorted(gpus, key=lambda gpu: gpu["verdict"])}


def current_allocations(database: Database, name: str, now: float) -> Json:
    """List the pods that had GPUs when the node last reported, even if the node is down now."""
    allocations = []
    with database.transaction(write=False) as db:
        for node in _nodes(db, now, sources.c.node == name):
            allocations += [_to_json(node, entry) for entry in node.entries(EntryKind.HOLD, now, now)]
    return {"holds": allocations}


def _nodes(db: Connection, now: float, *where: ColumnElement[bool]) -> Iterator[_NodeHistory]:
    cluster_names = {row.id: row.name for row in db.execute(select(clusters))}
    for row in db.execute(select(sources).where(*where).order_by(sources.c.node)).all():
        is_silent = row.cursor != RETIRED and row.heard < now - SILENCE_SECONDS
        cluster_name = cluster_names.get(row.cluster, "")
        yield _NodeHistory(db, row.cluster, cluster_name, row.node, row.heard if is_silent else None)


def _idle_on_node(node: _NodeHistory, period: float, below: float, now: float) -> Iterator[Json]:
    since = now - period
    # With the bounds swapped, these are the entries that span the whole period.
    allocations = {_consumer(entry): entry for entry in node.entries(EntryKind.HOLD, now, since)}
    if not allocations:
        return
    sums: dict[Consumer, _Seconds] = defaultdict(_Seconds)
    for time in node.busy_times(since, now):
        sums[time.consumer].measured += time.measured * time.overlap
        if time.overlap:  # All of the busy time may lie in the overlap, so all of it counts against idleness.
            sums[time.consumer].busy += time.busy
    max_unmeasured = period * _MAX_UNMEASURED_RATIO + min(_UNWRITTEN_SECONDS, period / 2)
    for consumer, allocation in sorted(allocations.items()):
        seconds = sums[consumer]
        if period - seconds.measured > max_unmeasured:
            if seconds.busy < below * period:
                yield _to_json(node, allocation) | {"verdict": "unknown", "busy": None}
        elif seconds.busy < below * seconds.measured:
            yield _to_json(node, allocation) | {"verdict": "idle", "busy": seconds.busy / seconds.measured}


def _node_seconds(
    node: _NodeHistory, since: float, until: float
) -> Iterator[tuple[dict[str, str], _Seconds]]:
    """Yield the node's GPU-seconds in parts, each with the names by which it can be grouped."""
    gaps = node.entries(EntryKind.GAP, since, until)
    if node.silent_since is not None:
        gaps.append(HistoryEntry(node.cluster, node.name, EntryKind.GAP, node.silent_since, None, {}))
    # A slot's time in a gap counts if the slot had a GPU when the gap began, which may be before the period.
    earliest = min([since, *(gap.started for gap in gaps)]) - SLACK_SECONDS
    location = {"cluster": node.cluster_name, "node": node.name}

    wall_seconds: dict[Consumer, float] = {}
    gpu_seconds: dict[tuple[Consumer, str, str], float] = defaultdict(float)
    for entries in _entries_by_slot(node, earliest, until).values():
        wall_seconds |= _wall_seconds(entries, since, until)
        for share in divide_slot_time(entries, gaps, since, until):
            model = share.entry.data.get("model", "")
            if share.state is UsageState.ALLOCATED:
                workload = share.entry.data.get("workload", "")
                gpu_seconds[_consumer(share.entry), workload, model] += share.seconds * share.portion
            else:
                yield (
                    location | {"state": share.state, "model": model},
                    _Seconds(share.seconds * share.portion),
                )

    sums: dict[Consumer, _Seconds] = defaultdict(_Seconds)
    for consumer, measured, busy, overlap in node.busy_times(since, until):
        sums[consumer].measured += measured * overlap
        sums[consumer].busy += busy * overlap
    for (consumer, workload, model), seconds in gpu_seconds.items():
        namespace, _, pod = consumer[1].partition("/")
        names = {"namespace": namespace, "workload": workload or f"Pod/{pod}", "pod": pod, "model": model}
        # The measurements are of the whole GPU, so they are scaled down to the pod's share of it.
        sampled = sums[consumer]
        scale = seconds / max(wall_seconds.get(consumer, 0), sampled.measured)
        yield (
            location | names | {"state": UsageState.ALLOCATED},
            _Seconds(seconds, sampled.measured * scale, sampled.busy * scale),
        )


def _entries_by_slot(node: _NodeHistory, since: float, until: float) -> dict[str, list[HistoryEntry]]:
    """The open entries of a silent node are taken to end when it was last heard from."""
    by_slot: dict[str, list[HistoryEntry]] = defaultdict(list)
    for kind in _SLOT_KINDS:
        for entry in node.entries(kind, since, until):
            by_slot[entry.slot].append(
                replace(entry, ended=node.silent_since) if entry.ended is None else entry
            )
    return by_slot


def _wall_seconds(entries: Sequence[HistoryEntry], since: float, until: float) -> dict[Consumer, float]:
    """Return for how long each pod had any part of the GPU. A pod may have several parts at once."""
    seconds: dict[Consumer, float] = defaultdict(float)
    counted_until: dict[Consumer, float] = {}
    allocations = (entry for entry in entries if entry.kind == EntryKind.HOLD)
    for allocation in sorted(allocations, key=lambda entry: entry.started):
        consumer = _consumer(allocation)
        start = max(allocation.started, counted_until.get(consumer, since))
        end = max(start, allocation.ended_by(until))
        seconds[consumer] += end - start
        counted_until[consumer] = end
    return seconds


def _consumer(allocation: HistoryEntry) -> Consumer:
    return allocation.slot, allocation.data.get("pod", "")


def _to_json(node: _NodeHistory, allocation: HistoryEntry) -> Json:
    return {
        "cluster": node.cluster_name,
        "node": node.name,
        "since": rfc3339(allocation.started),
        **allocation.data,
    }
