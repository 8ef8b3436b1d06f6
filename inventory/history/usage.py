"""Who had how many GPU-hours, and who has a GPU now and leaves it idle. It reads a node at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import ColumnElement, Connection, select

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import HOUR, SILENCE_SECONDS, EntryKind
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.tables import RETIRED, clusters, sources, spans
from gpuyard.inventory.history.time_shares import SLACK_SECONDS, UsageState, divide_slot_time
from gpuyard.inventory.history.timeline import HistoryEntry
from gpuyard.inventory.serial_records import rfc3339

Holder = tuple[str, str]
"""A slot and a pod."""

_SLOT_KINDS = (EntryKind.PLACEMENT, EntryKind.HOLD, EntryKind.FAULT, EntryKind.CORDON)
_MAX_UNMEASURED = 0.1
_UNFLUSHED_SECONDS = 300


@dataclass(frozen=True)
class _Node:
    db: Connection
    cluster: str
    cluster_name: str
    name: str
    silent_since: float | None

    def spans(self, kind: EntryKind, since: float, until: float) -> list[HistoryEntry]:
        during: ColumnElement[bool] = spans.c.ended.is_(None) | (spans.c.ended >= since)
        if kind is EntryKind.BUSY:  # So that the index serves.
            during &= spans.c.started >= since - HOUR
        columns = (spans.c[name] for name in ("cluster", "node", "kind", "started", "ended", "data"))
        here = spans.c.kind == kind.value, spans.c.node == self.name, spans.c.cluster == self.cluster
        query = select(*columns).where(*here, spans.c.started < until, during)
        return [HistoryEntry(*row) for row in self.db.execute(query)]

    def tallies(self, since: float, until: float) -> Iterator[tuple[Holder, float, float, float]]:
        """Measured and busy seconds, and how much of the time that they cover lies between the two."""
        for span in self.spans(EntryKind.BUSY, since, until):
            length = (ended := span.ended or span.started) - span.started
            inside = max(min(ended, until) - max(span.started, since), 0) / length if length else 1
            for slot, pod, measured, busy in span.data.get("tallies", ()):
                yield (slot, pod), measured, busy, inside


def gpu_hours(database: Database, since: float, until: float, by: Sequence[str], now: float) -> Json:
    """`by` has some of `api.history.GROUPS`."""
    until, sums = min(until, now), dict[tuple[str, ...], dict[str, float]]()
    with database.transaction(write=False) as db:
        for node in _nodes(db, now):
            for names, seconds in _account(node, since, until):
                own = sums.setdefault(tuple(names.get(key, "") for key in ("state", *by)), defaultdict(float))
                own |= {name: own[name] + more for name, more in seconds.items()}
    order, rows = list(UsageState), list[Json]()
    for (state, *values), own in sorted(
        sums.items(), key=lambda p: (order.index(UsageState(p[0][0])), -p[1]["all"])
    ):
        row: Json = {"state": state, **dict(zip(by, values, strict=True)), "hours": own["all"] / HOUR}
        if state == UsageState.ALLOCATED:
            row["busyHours"] = own["busy"] / HOUR if own["measured"] else None
            row["unmeasuredHours"] = max(own["all"] - own["measured"], 0) / HOUR
        rows.append(row)
    totals = {state.value: sum(row["hours"] for row in rows if row["state"] == state) for state in UsageState}
    totals["fleet"] = sum(totals.values())
    return {"since": rfc3339(since), "until": rfc3339(until), "hours": totals, "rows": rows}


def idle_gpus(database: Database, seconds: float, below: float, now: float) -> Json:
    """Of the GPUs that a pod has had all that time, those that were idle or may have been."""
    since, found = now - seconds, []
    with database.transaction(write=False) as db:
        for node in _nodes(db, now):
            holds = {_holder(hold): hold for hold in node.spans(EntryKind.HOLD, now, since)}
            measured, busy = defaultdict[Holder, float](float), defaultdict[Holder, float](float)
            for holder, some, active, inside in node.tallies(since, now) if holds else ():
                measured[holder] += some * inside
                busy[holder] += active if inside else 0  # All of it may lie inside.
            for holder, hold in sorted(holds.items()):
                known = seconds - measured[holder] <= seconds * _MAX_UNMEASURED + min(
                    _UNFLUSHED_SECONDS, seconds / 2
                )
                if busy[holder] < below * (measured[holder] if known else seconds):
                    verdict = {"verdict": "idle", "busy": busy[holder] / measured[holder]} if known else {}
                    found.append(_entry(node, hold) | {"verdict": "unknown", "busy": None} | verdict)
    return {"since": rfc3339(since), "gpus": sorted(found, key=lambda own: own["verdict"])}


def current_allocations(database: Database, name: str, now: float) -> Json:
    """As the node last told, even if it is down now."""
    with database.transaction(write=False) as db:
        nodes = _nodes(db, now, sources.c.node == name)
        return {
            "holds": [_entry(node, own) for node in nodes for own in node.spans(EntryKind.HOLD, now, now)]
        }


def _nodes(db: Connection, now: float, *where: ColumnElement[bool]) -> Iterator[_Node]:
    names = {row.id: row.name for row in db.execute(select(clusters))}
    for row in db.execute(select(sources).where(*where).order_by(sources.c.node)).all():
        silent = row.cursor != RETIRED and row.heard < now - SILENCE_SECONDS
        yield _Node(db, row.cluster, names.get(row.cluster, ""), row.node, row.heard if silent else None)


def _account(node: _Node, since: float, until: float) -> Iterator[tuple[dict[str, str], dict[str, float]]]:
    gaps, slots = node.spans(EntryKind.GAP, since, until), dict[str, list[HistoryEntry]]()
    if node.silent_since is not None:
        gaps.append(HistoryEntry(node.cluster, node.name, EntryKind.GAP, node.silent_since, None, {}))
    earliest = min([since, *(gap.started for gap in gaps)]) - SLACK_SECONDS
    for span in (span for kind in _SLOT_KINDS for span in node.spans(kind, earliest, until)):
        cut = replace(span, ended=node.silent_since) if span.ended is None else span
        slots.setdefault(span.location[2], []).append(cut)
    had, shares = defaultdict[Holder, float](float), defaultdict[tuple[Holder, str, str], float](float)
    where = {"cluster": node.cluster_name, "node": node.name}
    for own in slots.values():
        for part in divide_slot_time(own, gaps, since, until):
            model = part.span.data.get("model", "")
            if part.state is UsageState.ALLOCATED:
                key = _holder(part.span), part.span.data.get("workload", ""), model
                shares[key] += part.seconds * part.portion
            else:
                yield where | {"state": part.state, "model": model}, {"all": part.seconds * part.portion}
        had |= _held_seconds(own, since, until)
    measured, busy = defaultdict[Holder, float](float), defaultdict[Holder, float](float)
    for holder, some, active, inside in node.tallies(since, until):
        measured[holder] += some * inside
        busy[holder] += active * inside
    for (holder, workload, model), seconds in shares.items():
        namespace, _, pod = holder[1].partition("/")
        names = {"namespace": namespace, "workload": workload or f"Pod/{pod}", "pod": pod, "model": model}
        scale = seconds / max(had[holder], measured[holder])
        amounts = {"all": seconds, "measured": measured[holder] * scale, "busy": busy[holder] * scale}
        yield where | names | {"state": UsageState.ALLOCATED}, amounts


def _held_seconds(own: Sequence[HistoryEntry], since: float, until: float) -> dict[Holder, float]:
    """A pod may have several devices of one card at once."""
    seconds, reached = defaultdict[Holder, float](float), dict[Holder, float]()
    for hold in sorted((span for span in own if span.kind == EntryKind.HOLD), key=lambda span: span.started):
        start = max(hold.started, reached.get(holder := _holder(hold), since))
        reached[holder] = max(start, min(until if hold.ended is None else hold.ended, until))
        seconds[holder] += reached[holder] - start
    return seconds


def _holder(hold: HistoryEntry) -> Holder:
    return hold.location[2], hold.data.get("pod", "")


def _entry(node: _Node, hold: HistoryEntry) -> Json:
    return {"cluster": node.cluster_name, "node": node.name, "since": rfc3339(hold.started), **hold.data}
