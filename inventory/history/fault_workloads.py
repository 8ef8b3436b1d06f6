"""Says which workloads had a GPU when it failed, and which had application errors on it."""

from collections import Counter
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import EntryKind
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.tables import sources, spans

MAX_APPLICATION_ERRORS = 50_000

# A driver may report a fault only after the program that caused it has ended.
_LATE_REPORT_SECONDS = 30
_PODS_PER_QUERY = 500


class WorkloadOnGpu(NamedTuple):
    pod: str
    """One of its pods that had the GPU, as `namespace/name`."""
    workload: str | None
    """That pod's controller, as `Kind/name`."""
    gpus: int
    """The number of GPUs that the controller's pods had in the cluster."""


def workloads_at(
    database: Database, cluster: str, node: str, slot: str, second: float
) -> list[WorkloadOnGpu] | None:
    """Return the workloads that had the GPU in that second, or None if the journal is not read that far."""
    of_node = (spans.c.cluster == cluster) & (spans.c.node == node)
    with database.transaction(write=False) as db:
        heard = db.scalar(select(sources.c.heard).where(sources.c.cluster == cluster, sources.c.node == node))
        if heard is None or heard < second:
            return None
        query = select(spans.c.data, spans.c.ended).where(_held_at(second), of_node, spans.c.slot == slot)
        holds = db.execute(query.order_by(spans.c.pod)).all()
        current = [hold for hold in holds if hold.ended is None or hold.ended >= second]
        by_workload = {_workload_key(hold.data): hold.data for hold in current or holds}
        return [
            WorkloadOnGpu(data["pod"], data.get("workload"), _count_gpus(db, cluster, data, second))
            for data in by_workload.values()
        ]


def application_errors(database: Database, cluster: str, since: float, _now: float) -> Json:
    """Count the applications' errors since that time, for each GPU, error and workload, newest first."""
    query = select(spans.c.node, spans.c.data).where(
        spans.c.cluster == cluster,
        spans.c.ended >= since,
        spans.c.kind == EntryKind.FAULT.value,
        # Only an application's error has a count.
        spans.c.data["count"].as_string().is_not(None),
    )
    with database.transaction(write=False) as db:
        faults = db.execute(query.order_by(spans.c.started.desc()).limit(MAX_APPLICATION_ERRORS + 1)).all()
        workloads = _workloads_of(
            db, cluster, sorted({row.data["pod"] for row in faults if "pod" in row.data})
        )
    errors: dict[tuple[object, ...], Json] = {}
    counts = Counter[tuple[object, ...]]()
    for node, data in faults[:MAX_APPLICATION_ERRORS]:
        # An error on a shared GPU may have no known pod, and then it has no workload either.
        workload = workloads.get(data.get("pod", ""))
        gpu = data.get("uuid") or data.get("serial") or (node, data.get("slot"))
        key = gpu, data.get("fault"), data.get("xid"), workload
        counts[key] += data.get("count", 1)
        entry = {
            name: data[name] for name in ("slot", "uuid", "serial", "model", "fault", "xid") if name in data
        }
        names = {"namespace": workload[0], "workload": workload[1]} if workload else {}
        errors.setdefault(key, {"node": node, **entry, **names})
    return {
        "errors": [entry | {"count": counts[key]} for key, entry in errors.items()],
        "truncated": len(faults) > MAX_APPLICATION_ERRORS,
    }


def _held_at(second: float) -> ColumnElement[bool]:
    lasted = spans.c.ended.is_(None) | (spans.c.ended >= second - _LATE_REPORT_SECONDS)
    return (spans.c.kind == EntryKind.HOLD.value) & (spans.c.started < second + 1) & lasted


def _workload_key(hold: Json) -> tuple[str, str]:
    namespace, _, name = hold["pod"].partition("/")
    return namespace, hold.get("workload") or f"Pod/{name}"


def _count_gpus(db: Connection, cluster: str, hold: Json, second: float) -> int:
    if "workload" not in hold:
        return 1
    namespace, workload = _workload_key(hold)
    query = select(spans.c.node, spans.c.slot).where(
        spans.c.cluster == cluster,
        _held_at(second),
        spans.c.pod.startswith(f"{namespace}/", autoescape=True),
        spans.c.data["workload"].as_string() == workload,
    )
    return len(db.execute(query.distinct()).all())


def _workloads_of(db: Connection, cluster: str, pods: list[str]) -> dict[str, tuple[str, str]]:
    workloads: dict[str, tuple[str, str]] = {}
    for start in range(0, len(pods), _PODS_PER_QUERY):
        query = select(spans.c.data).where(
            spans.c.kind == EntryKind.HOLD.value,
            spans.c.pod.in_(pods[start : start + _PODS_PER_QUERY]),
            spans.c.cluster == cluster,
        )
        workloads |= {
            hold["pod"]: _workload_key(hold) for hold in db.scalars(query.order_by(spans.c.started))
        }
    return workloads
