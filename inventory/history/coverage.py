"""Works out what an answer from the history may lack, and why."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, partial

from sqlalchemy import Connection, func, select

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import CLOCK_STEP_SECONDS, SILENCE_SECONDS, EntryKind
from gpuyard.domain.text import join_truncated
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.tables import LOST_JOURNAL, RECORDING, RETIRED, clusters, sources, spans
from gpuyard.inventory.serial_records import rfc3339

# The controller notes once a minute that it is recording. A shorter pause than this is not reported, since
# no node joins, runs a pod and leaves within it.
_MIN_PAUSE_SECONDS = 180
_MAX_PAUSES_LISTED = 10
_MAX_NODES_NAMED = 5


class IncompleteReason(StrEnum):
    NOT_RECORDED = "NotRecorded"
    RESTORING = "Restoring"
    CATCHING_UP = "CatchingUp"
    JOURNALS_UNREAD = "JournalsUnread"
    GAPS = "Gaps"
    CLOCK_SKEW = "ClockSkew"


@dataclass(frozen=True)
class IngestProgress:
    """What the running controller knows about its reading of the journals, and the database does not."""

    cluster: str = ""
    """This cluster's ID. It is empty until the controller has begun to record."""
    starting: bool = False
    restoring: Collection[str] = ()
    """A sentence for each backup that has not been read."""
    catching_up: Collection[str] = ()
    """The nodes whose journals have not been read to the end yet."""
    unread: Collection[str] = ()
    """The nodes whose agents cannot be reached."""
    skewed: Collection[str] = ()
    """The nodes whose clocks disagree with the controller's."""


@dataclass(frozen=True)
class QueryScope:
    """The period and the nodes that an answer is about."""

    since: float | None
    """None means from the beginning of the history."""
    until: float
    nodes: Collection[str] | None = None
    """None means every node."""
    shows_gaps: bool = False
    """Whether the answer itself lists the gaps in which a node's agent recorded nothing."""

    def includes(self, node: str) -> bool:
        return self.nodes is None or node in self.nodes


def incomplete_reasons(
    database: Database, scope: QueryScope, progress: IngestProgress, now: float
) -> list[Json]:
    """Return why the history may not cover the whole scope. The list is empty if it does."""
    reasons = [_reason(IncompleteReason.RESTORING, message) for message in progress.restoring]
    if progress.starting and not reasons:
        message = "The controller is not yet reading the nodes' journals."
        reasons.append(_reason(IncompleteReason.CATCHING_UP, message))
    with database.transaction(write=False) as db:
        cluster_names = {row.id: row.name for row in db.execute(select(clusters))}
        # Many answers do not need these times, and one query gives them for every cluster.
        first_placements = cache(partial(first_placement_times, db))
        for cluster, name in cluster_names.items():
            subject = f"The record of {name}" if len(cluster_names) > 1 else "The record"
            reasons += _unrecorded_periods(db, cluster, subject, scope, now, first_placements)
        return [*reasons, *_reasons_about_nodes(db, scope, progress, now)]


def first_placement_times(db: Connection) -> dict[str, float]:
    """Return when the history first has a GPU in each cluster, by the cluster's ID."""
    # Given a condition on the cluster, SQLite would choose that index, and read the cluster's every entry.
    query = select(spans.c.cluster, func.min(spans.c.started)).where(
        spans.c.kind == EntryKind.PLACEMENT.value
    )
    return dict(db.execute(query.group_by(spans.c.cluster)).all())


def _unrecorded_periods(
    db: Connection,
    cluster: str,
    subject: str,
    scope: QueryScope,
    now: float,
    first_placements: Callable[[], Mapping[str, float]],
) -> Iterator[Json]:
    query = select(spans.c.started, spans.c.ended).where(
        spans.c.kind == RECORDING, spans.c.node == "", spans.c.cluster == cluster
    )
    recordings = [(row.started, row.ended) for row in db.execute(query.order_by(spans.c.started))]
    # A cluster that runs release 0.1.0 notes no recordings in a shared database.
    began = recordings[0][0] if recordings else first_placements().get(cluster) or now
    since = scope.since
    if since is None:
        # With no period asked for, something is missing only if a GPU was there before the record began.
        since = (first_placements().get(cluster) or began) + CLOCK_STEP_SECONDS
    if since < min(began, scope.until):
        effect = "Of the time before, it has only what the remaining nodes' journals still held."
        message = f"{subject} begins at {rfc3339(began)}. {effect}"
        yield _reason(IncompleteReason.NOT_RECORDED, message, since=scope.since, until=began)
    if not recordings:
        return

    pauses = []
    recorded_until = began
    for started, ended in [*recordings, (now, now)]:
        if started - recorded_until > _MIN_PAUSE_SECONDS and recorded_until < scope.until and started > since:
            pauses.append((recorded_until, started))
        recorded_until = max(recorded_until, ended)
    verb = "was not kept"
    if len(pauses) > _MAX_PAUSES_LISTED:
        pauses = [(pauses[0][0], pauses[-1][1])]
        verb = "was not always kept"
    for start, end in pauses:
        effect = "A node that joined and left in that time is missing."
        message = f"{subject} {verb} from {rfc3339(start)} to {rfc3339(end)}. {effect}"
        yield _reason(IncompleteReason.NOT_RECORDED, message, since=start, until=end)


def _reasons_about_nodes(
    db: Connection, scope: QueryScope, progress: IngestProgress, now: float
) -> Iterator[Json]:
    existing = db.execute(select(sources).where(sources.c.cursor != RETIRED)).all()
    covered = {row.node for row in existing if row.cluster == progress.cluster and row.heard >= scope.until}
    catching_up = set(progress.catching_up) - covered
    silent = {row.node for row in existing if row.heard < min(scope.until, now - SILENCE_SECONDS)}
    unread = (silent | (set(progress.unread) - covered)) - catching_up
    # A question about the past may have part of its answer on any node that is still being read.
    if scope.since == scope.until:
        catching_up = set(filter(scope.includes, catching_up))
    yield from _naming_nodes(
        IncompleteReason.CATCHING_UP, "The controller is still reading the journals of", catching_up
    )
    yield from _naming_nodes(
        IncompleteReason.JOURNALS_UNREAD,
        "The controller cannot read the journals of",
        filter(scope.includes, unread),
    )
    yield from _naming_nodes(IncompleteReason.GAPS, "The record has gaps for", _nodes_with_gaps(db, scope))
    yield from _naming_nodes(
        IncompleteReason.CLOCK_SKEW,
        "The controller's clock disagrees with that of",
        filter(scope.includes, progress.skewed),
    )


def _nodes_with_gaps(db: Connection, scope: QueryScope) -> Iterator[str]:
    query = select(spans.c.node, spans.c.data).where(
        spans.c.kind == EntryKind.GAP.value,
        spans.c.started < scope.until,
        spans.c.ended.is_(None) | (spans.c.ended > (scope.since or 0)),
    )
    if scope.nodes is not None:
        query = query.where(spans.c.node.in_(scope.nodes))
    for row in db.execute(query):
        # A gap in which entries were lost counts even if the answer lists it.
        if not scope.shows_gaps or row.data.get("reason", "").startswith(LOST_JOURNAL):
            yield row.node


def _naming_nodes(reason: IncompleteReason, sentence_start: str, nodes: Iterable[str]) -> Iterator[Json]:
    """Yield the reason if there are any nodes."""
    names = sorted(set(nodes))
    if names:
        count = "1 node" if len(names) == 1 else f"{len(names):,} nodes"
        message = f"{sentence_start} {count}: {join_truncated(names, _MAX_NODES_NAMED)}."
        yield _reason(reason, message) | {"nodes": names}


def _reason(reason: IncompleteReason, message: str, **times: float | None) -> Json:
    known_times = {name: rfc3339(moment) for name, moment in times.items() if moment is not None}
    return {"reason": reason.value, "message": message, **known_times}
