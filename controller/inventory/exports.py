"""The policy's exporters, each with a courier of its own so that none waits for another."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

from gpuyard.api.policy.inventory import Exporter, Inventory
from gpuyard.api.telemetry import Family, Series
from gpuyard.controller.inventory.courier import Courier
from gpuyard.controller.inventory.crew import Crew
from gpuyard.controller.inventory.destinations import destination
from gpuyard.controller.inventory.store import Store
from gpuyard.controller.plan import Verdict
from gpuyard.daemon.chore import STARTING, Chore
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.tally import Tally
from gpuyard.kube.client import Client

_WAITING = Family("gpuyard_export_backlog_records", "gauge", "Records in the outbox.")
_AGE = Family("gpuyard_export_backlog_age_seconds", "gauge", "How long the oldest has waited.")
_DROPPED = Family("gpuyard_export_dropped_records_total", "counter", "Records that found it full.")


class Exports:
    def __init__(
        self, client: Client, database: Database, namespace: str, cluster: Callable[[], str]
    ) -> None:
        self.settings: Inventory | None = None
        self.tally = Tally()
        self.chore = Chore("exporters", self._muster, None)
        self._resolve = partial(destination, client, namespace)
        self._database = database
        self._cluster = cluster
        self._crew = Crew(self._courier)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._group:
                await self.chore.run()
        finally:
            self._crew.match(self._group, {})

    def verdict(self) -> Verdict | None:
        """None until every exporter has been tried."""
        couriers, names = (
            self._crew.members,
            [e.name for e in self.settings.exporters] if self.settings else [],
        )
        if any(name not in couriers or couriers[name].chore.problem == STARTING for name in names):
            return None
        failing = {name: courier for name in names if (courier := couriers[name]).chore.problem}
        troubles = [
            f"{name}: {courier.chore.problem}; records waiting: {courier.backlog.records}"
            + f", dropped: {courier.dropped}" * bool(courier.dropped)
            for name, courier in failing.items()
        ]
        if troubles:
            dropping = any(courier.dropped for courier in failing.values())
            return Verdict("False", "BacklogFull" if dropping else "Backlog", ". ".join(troubles))
        lost = [
            f"; {name} has dropped {couriers[name].dropped} records"
            for name in names
            if couriers[name].dropped
        ]
        return Verdict("True", "Delivering", f"the exporters are {', '.join(names)}{''.join(lost)}")

    def series(self) -> Iterator[Series]:
        for name, courier in self._crew.members.items():
            labels, since = {"exporter": name}, courier.backlog.since
            yield _WAITING, labels, courier.backlog.records
            yield _AGE, labels, time.time() - since if since else 0
            yield _DROPPED, labels, courier.dropped
        yield from self.tally.series()

    async def _muster(self) -> None:
        settings = self.settings if self._cluster() else None
        wanted = {e.name: (e, settings.max_backlog) for e in settings.exporters} if settings else {}
        self._crew.match(self._group, wanted)
        for courier in self._crew.members.values():
            courier.chore.wake()

    def _courier(self, name: str, terms: tuple[Exporter, int]) -> Courier:
        resolve = partial(self._resolve, terms[0])
        return Courier(name, resolve, Store(self._database), self._cluster(), terms[1], self.tally)
