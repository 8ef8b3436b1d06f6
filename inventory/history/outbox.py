"""The batches that wait for each exporter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, insert, select

from gpuyard.inventory.history.database import Database, upsert
from gpuyard.inventory.history.tables import exported, outbox
from gpuyard.inventory.records import Batch


@dataclass(frozen=True)
class Backlog:
    records: int = 0
    since: float | None = None


def enqueue(db: Connection, cluster: str, exporter: str, batches: Sequence[Batch], now: float) -> None:
    """Inside the transaction that moves the cursor, so a reading is either in both or in neither."""
    queue = {"cluster": cluster, "exporter": exporter}
    if batches:
        rows = [queue | {"queued": now, "records": len(b.records()), "batch": vars(b)} for b in batches]
        db.execute(insert(outbox), rows)
    nodes = [queue | {"node": node, "at": now} for node in {batch.node for batch in batches}]
    upsert(db, exported, ("cluster", "node", "exporter"), nodes)


class Outbox:
    def __init__(self, database: Database, cluster: str, exporter: str) -> None:
        self._database = database
        self._own = (outbox.c.cluster == cluster) & (outbox.c.exporter == exporter)

    def oldest(self, count: int) -> dict[int, Batch]:
        query = select(outbox.c.id, outbox.c.batch).where(self._own).order_by(outbox.c.id).limit(count)
        with self._database.transaction(write=False) as db:
            return {id_: Batch(**batch) for id_, batch in db.execute(query)}

    def remove(self, ids: Collection[int]) -> None:
        with self._database.transaction() as db:
            db.execute(delete(outbox).where(outbox.c.id.in_(ids)))

    def trim(self, limit: int) -> tuple[Backlog, int]:
        """What is left, and how many records had to go. The newest batch always stays."""
        with self._database.transaction() as db:
            if (before := self._backlog(db)).records <= limit:
                return before, 0
            newer = func.sum(outbox.c.records).over(order_by=outbox.c.id.desc())
            queue = select(outbox.c.id, outbox.c.records, newer.label("total")).where(self._own).subquery()
            excess = select(queue.c.id).where(queue.c.total > limit, queue.c.total > queue.c.records)
            db.execute(delete(outbox).where(outbox.c.id.in_(excess)))
            after = self._backlog(db)
            return after, before.records - after.records

    def _backlog(self, db: Connection) -> Backlog:
        first = select(outbox.c.queued).where(self._own).order_by(outbox.c.id).limit(1)
        return Backlog(
            int(db.scalar(select(func.sum(outbox.c.records)).where(self._own)) or 0), db.scalar(first)
        )
