"""Runs a worker for each of the policy's exporters, so that none waits for another."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from gpuyard.api.clusterpolicy.inventory import Exporter
from gpuyard.controller.export.credentials import resolve_destination
from gpuyard.controller.export.worker import ExportWorker
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.framework.worker_set import WorkerSet
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.controller.history.reconciler import HistoryReconciler
from gpuyard.inventory.export_metrics import ExportMetrics
from gpuyard.kube.control_loop import STARTING


class _WorkerSettings(NamedTuple):
    exporter: Exporter
    max_backlog: int


class ExportReconciler(Reconciler):
    has_standby_metrics = True

    def __init__(self, context: Context) -> None:
        super().__init__(context, "exporters")
        self._history = context.get(HistoryReconciler)
        self._metrics = ExportMetrics()
        self._workers = WorkerSet(self._make_worker)
        self._history.on_outbox_change(self.loop.trigger)
        self.watch(self.cache.policy, debounce=0)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._group:
                await super().run()
        finally:
            self._workers.sync(self._group, {})

    async def reconcile(self) -> None:
        spec = self.cache.policy.spec
        wanted = {}
        if spec and self._history.cluster_id:
            max_backlog = spec.inventory.max_backlog
            wanted = {
                exporter.name: _WorkerSettings(exporter, max_backlog) for exporter in spec.inventory.exporters
            }
        self._workers.sync(self._group, wanted)
        for worker in self._workers.workers.values():
            worker.loop.trigger()

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        spec = self.cache.policy.spec
        names = [exporter.name for exporter in spec.inventory.exporters] if spec else []
        if not names:
            return {}
        workers = self._workers.workers
        if any(name not in workers or workers[name].loop.problem == STARTING for name in names):
            return {"ExportReady": None}
        return {"ExportReady": _readiness({name: workers[name] for name in names})}

    def metrics(self) -> Iterator[Metric]:
        labels = ["exporter"]
        waiting = GaugeMetricFamily(
            "gpuyard_export_backlog_records", "Records that wait to be exported.", labels=labels
        )
        age = GaugeMetricFamily(
            "gpuyard_export_backlog_age_seconds", "How long the oldest record has waited.", labels=labels
        )
        dropped = CounterMetricFamily(
            "gpuyard_export_dropped_records_total",
            "Records dropped because the backlog was full.",
            labels=labels,
        )
        for name, worker in self._workers.workers.items():
            waiting.add_metric([name], worker.backlog.records)
            age.add_metric([name], time.time() - worker.backlog.since if worker.backlog.since else 0)
            dropped.add_metric([name], worker.dropped)
        yield from (waiting, age, dropped)
        self._metrics.retain(lambda node, _: self.cache.nodes.get(node) is not None)
        yield from self._metrics.collect()

    def _make_worker(self, name: str, settings: _WorkerSettings) -> ExportWorker:
        return ExportWorker(
            name,
            partial(resolve_destination, self.client, self.context.installation.namespace, settings.exporter),
            AsyncDatabase(self.context.database),
            self._history.cluster_id,
            settings.max_backlog,
            self._metrics,
        )


def _readiness(workers: Mapping[str, ExportWorker]) -> ConditionResult:
    failing = {name: worker for name, worker in workers.items() if worker.loop.problem}
    if failing:
        reason = "BacklogFull" if any(worker.dropped for worker in failing.values()) else "Backlog"
        message = ". ".join(_describe_failure(name, worker) for name, worker in failing.items())
        return ConditionResult("False", reason, message)
    message = f"the exporters are {', '.join(workers)}"
    for name, worker in workers.items():
        if worker.dropped:
            message += f"; {name} has dropped {worker.dropped} records"
    return ConditionResult("True", "Delivering", message)


def _describe_failure(name: str, worker: ExportWorker) -> str:
    text = f"{name}: {worker.loop.problem}; records waiting: {worker.backlog.records}"
    return f"{text}, dropped: {worker.dropped}" if worker.dropped else text
