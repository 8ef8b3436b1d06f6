"""The policy's exporters, each with a courier of its own so that none waits for another."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

from gpuyard.api.clusterpolicy.inventory import Exporter, Inventory
from gpuyard.controller.export.credentials import resolve_destination
from gpuyard.controller.export.worker import ExportWorker
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.worker_set import WorkerSet
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.domain.telemetry import Family, Series
from gpuyard.inventory.export_metrics import ExportMetrics
from gpuyard.inventory.history.database import Database
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import STARTING, ControlLoop

_WAITING = Family("gpuyard_export_backlog_records", "gauge", "Records in the outbox.")
_AGE = Family("gpuyard_export_backlog_age_seconds", "gauge", "How long the oldest has waited.")
_DROPPED = Family("gpuyard_export_dropped_records_total", "counter", "Records that found it full.")


class ExportReconciler:
    def __init__(
        self, client: Client, database: Database, namespace: str, cluster: Callable[[], str]
    ) -> None:
        self.settings: Inventory | None = None
        self.tally = ExportMetrics()
        self.loop = ControlLoop("exporters", self._muster, None)
        self._resolve = partial(resolve_destination, client, namespace)
        self._database = database
        self._cluster = cluster
        self._crew = WorkerSet(self._courier)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._group:
                await self.loop.run()
        finally:
            self._crew.sync(self._group, {})

    def verdict(self) -> ConditionResult | None:
        """None until every exporter has been tried."""
        couriers, names = (
            self._crew.workers,
            [e.name for e in self.settings.exporters] if self.settings else [],
        )
        if any(name not in couriers or couriers[name].loop.problem == STARTING for name in names):
            return None
        failing = {name: courier for name in names if (courier := couriers[name]).loop.problem}
        troubles = [
            f"{name}: {courier.loop.problem}; records waiting: {courier.backlog.records}"
            + f", dropped: {courier.dropped}" * bool(courier.dropped)
            for name, courier in failing.items()
        ]
        if troubles:
            dropping = any(courier.dropped for courier in failing.values())
            return ConditionResult("False", "BacklogFull" if dropping else "Backlog", ". ".join(troubles))
        lost = [
            f"; {name} has dropped {couriers[name].dropped} records"
            for name in names
            if couriers[name].dropped
        ]
        return ConditionResult("True", "Delivering", f"the exporters are {', '.join(names)}{''.join(lost)}")

    def series(self) -> Iterator[Series]:
        for name, courier in self._crew.workers.items():
            labels, since = {"exporter": name}, courier.backlog.since
            yield _WAITING, labels, courier.backlog.records
            yield _AGE, labels, time.time() - since if since else 0
            yield _DROPPED, labels, courier.dropped
        yield from self.tally.series()

    async def _muster(self) -> None:
        settings = self.settings if self._cluster() else None
        wanted = {e.name: (e, settings.max_backlog) for e in settings.exporters} if settings else {}
        self._crew.sync(self._group, wanted)
        for courier in self._crew.workers.values():
            courier.loop.trigger()

    def _courier(self, name: str, terms: tuple[Exporter, int]) -> ExportWorker:
        resolve = partial(self._resolve, terms[0])
        return ExportWorker(
            name, resolve, AsyncDatabase(self._database), self._cluster(), terms[1], self.tally
        )
