"""Says what an answer from the history may lack, and why."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import Connection, func, select

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import CLOCK_STEP_SECONDS, SILENCE_SECONDS, EntryKind
from gpuyard.domain.text import join_truncated
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.tables import LOST_JOURNAL, RECORDING, RETIRED, clusters, sources, spans
from gpuyard.inventory.serial_records import rfc3339

# A recording is extended once a minute, and no node joins, runs a pod and leaves in the rest of this time.
_PAUSE_SECONDS = 180
_NAMED = 5
_MAX_PAUSES = 10


class IncompleteReason(StrEnum):
    NOT_RECORDED = "NotRecorded"
    RESTORING = "Restoring"
    CATCHING_UP = "CatchingUp"
    JOURNALS_UNREAD = "JournalsUnread"
    GAPS = "Gaps"
    CLOCK_SKEW = "ClockSkew"


@dataclass(frozen=True)
class IngestProgress:
    """What the running controller knows, and the store does not."""

    cluster: str = ""
    """It is empty until the controller has begun to record."""
    starting: bool = False
    restoring: Collection[str] = ()
    """A sentence for each backup that has not been read."""
    catching_up: Collection[str] = ()
    unread: Collection[str] = ()
    skewed: Collection[str] = ()


@dataclass(frozen=True)
class QueryScope:
    """What an answer is about."""

    since: float | None
    """None asks for all that there is."""
    until: float
    nodes: Collection[str] | None = None
    """None is every node."""
    shows_gaps: bool = False
    """Whether the answer itself lists the gaps in which a node's agent recorded nothing."""

    def includes(self, node: str) -> bool:
        return self.nodes is None or node in self.nodes


def incomplete_reasons(
    database: Database, scope: QueryScope, progress: IngestProgress, now: float
) -> list[Json]:
    """The list is empty if the record covers all of the scope."""
    found = [_shortfall(IncompleteReason.RESTORING, message) for message in progress.restoring]
    if progress.starting and not found:
        found.append(
            _shortfall(IncompleteReason.CATCHING_UP, "The controller is not yet reading the nodes' journals.")
        )
    with database.transaction(write=False) as db:
        names = {row.id: row.name for row in db.execute(select(clusters))}
        for cluster, name in names.items():
            record = f"The record of {name}" if len(names) > 1 else "The record"
            found += _not_recorded(db, cluster, record, scope, now)
        return [*found, *_of_nodes(db, scope, progress, now)]


def _not_recorded(db: Connection, cluster: str, record: str, scope: QueryScope, now: float) -> Iterator[Json]:
    here = spans.c.cluster == cluster
    query = select(spans.c.started, spans.c.ended).where(spans.c.kind == RECORDING, spans.c.node == "", here)
    placed = select(func.min(spans.c.started)).where(spans.c.kind == EntryKind.PLACEMENT.value, here)
    recordings = [(row.started, row.ended) for row in db.execute(query.order_by(spans.c.started))]
    # A cluster that runs release 0.1.0 notes no recordings in a shared store.
    began = recordings[0][0] if recordings else db.scalar(placed) or now
    # With no period asked for, only a card that was there before the record shows that something is missing.
    since = (db.scalar(placed) or began) + CLOCK_STEP_SECONDS if scope.since is None else scope.since
    if since < min(began, scope.until):
        rest = "Of the time before, it has only what the remaining nodes' journals still held."
        message = f"{record} begins at {rfc3339(began)}. {rest}"
        yield _shortfall(IncompleteReason.NOT_RECORDED, message, since=scope.since, until=began)
    reached, pauses = began, []
    for started, ended in [*recordings, (now, now)] if recordings else ():
        if started - reached > _PAUSE_SECONDS and reached < scope.until and started > since:
            pauses.append((reached, started))
        reached = max(reached, ended)
    for start, end in [(pauses[0][0], pauses[-1][1])] if len(pauses) > _MAX_PAUSES else pauses:
        kept = "was not always kept" if len(pauses) > _MAX_PAUSES else "was not kept"
        rest = "A node that joined and left in that time is missing."
        message = f"{record} {kept} from {rfc3339(start)} to {rfc3339(end)}. {rest}"
        yield _shortfall(IncompleteReason.NOT_RECORDED, message, since=start, until=end)


def _of_nodes(db: Connection, scope: QueryScope, progress: IngestProgress, now: float) -> Iterator[Json]:
    living = db.execute(select(sources).where(sources.c.cursor != RETIRED)).all()
    covered = {row.node for row in living if row.cluster == progress.cluster and row.heard >= scope.until}
    catching_up = set(progress.catching_up) - covered
    silent = {row.node for row in living if row.heard < min(scope.until, now - SILENCE_SECONDS)}
    unread = (silent | (set(progress.unread) - covered)) - catching_up
    # What a scope has of the past may lie on any node that is being read.
    if scope.since == scope.until:
        catching_up = set(filter(scope.includes, catching_up))
    yield from _naming(
        IncompleteReason.CATCHING_UP, "The controller is still reading the journals of", catching_up
    )
    yield from _naming(
        IncompleteReason.JOURNALS_UNREAD,
        "The controller cannot read the journals of",
        filter(scope.includes, unread),
    )
    query = select(spans.c.node, spans.c.data).where(
        spans.c.kind == EntryKind.GAP.value,
        spans.c.started < scope.until,
        spans.c.ended.is_(None) | (spans.c.ended > (scope.since or 0)),
        *(() if scope.nodes is None else [spans.c.node.in_(scope.nodes)]),
    )
    gaps = (
        row.node
        for row in db.execute(query)
        if not scope.shows_gaps or row.data.get("reason", "").startswith(LOST_JOURNAL)
    )
    yield from _naming(IncompleteReason.GAPS, "The record has gaps for", gaps)
    yield from _naming(
        IncompleteReason.CLOCK_SKEW,
        "The controller's clock disagrees with that of",
        filter(scope.includes, progress.skewed),
    )


def _naming(reason: IncompleteReason, start: str, nodes: Iterable[str]) -> Iterator[Json]:
    if names := sorted(set(nodes)):
        count = f"{len(names):,} node{'s' * (len(names) > 1)}"
        yield _shortfall(reason, f"{start} {count}: {join_truncated(names, _NAMED)}.") | {"nodes": names}


def _shortfall(reason: IncompleteReason, message: str, **times: float | None) -> Json:
    known = {name: rfc3339(moment) for name, moment in times.items() if moment is not None}
    return {"reason": reason.value, "message": message, **known}
