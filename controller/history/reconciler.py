"""Puts the controller's inventory together, and says how it is doing."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.config import BackupMode, Settings
from gpuyard.controller.export.reconciler import ExportReconciler
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.history import query_server
from gpuyard.controller.history.backup import previous_controller
from gpuyard.controller.history.backup.reconciler import HistoryBackupReconciler
from gpuyard.controller.history.ingester import JournalIngester
from gpuyard.controller.physicalgpu.reconciler import PhysicalGpuReconciler
from gpuyard.inventory.history.database import Database
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.kube.kinds import DEPLOYMENT

_REVIEW_SECONDS = 1
_NAMED = 3


class HistoryReconciler:
    def __init__(
        self,
        client: Client,
        observer: ClusterCache,
        database: Database,
        settings: Settings,
        namespace: str,
        changed: Callable[[], None],
    ) -> None:
        self.exports = ExportReconciler(client, database, namespace, lambda: self._chronicle.scribe.cluster)
        self._steward = PhysicalGpuReconciler(client, observer, settings.resync_interval)
        backup = settings.history_backup
        self._backups = (
            HistoryBackupReconciler(client, database, backup, namespace, self._restored) if backup else None
        )
        self._chronicle: JournalIngester = JournalIngester(
            client, observer, database, namespace, self.exports.loop.trigger, self._backups
        )
        self._copy_old_history = (
            partial(previous_controller.copy_history, client, database, backup, namespace)
            if backup and backup.mode is BackupMode.ON
            else None
        )
        self._prepared = asyncio.Event()
        self.queries = query_server.handlers(
            database, self._chronicle.agents, self._chronicle.progress, self._chronicle.clock.now
        )
        self._client = client
        self._observer = observer
        self._settings = settings
        self._deployment = DEPLOYMENT.path(namespace, CONTROLLER_NAME)
        self._changed = changed
        self._reviewed: object = None
        self.chores = [self._steward.loop, self._chronicle.upkeep]
        for index in (observer.nodes, observer.physical_gpus, observer.claims):
            index.on_change(lambda: observer.nudge(self._steward.loop))

    async def prepare(self) -> None:
        """On every replica, whether or not it leads."""
        if self._copy_old_history:
            await self._copy_old_history()
        self._prepared.set()

    def unready(self) -> list[str]:
        return [] if self._prepared.is_set() else ["history: copying that of the old controller"]

    async def run(self) -> None:
        """On the leader."""
        review = ControlLoop("inventory status", self._review, _REVIEW_SECONDS)
        try:
            async with asyncio.TaskGroup() as group:
                for part in (self._steward.loop, self._chronicle, self.exports, review):
                    group.create_task(part.run())
                if self._backups:
                    await self._prepared.wait()
                    await self._backups.run()
        finally:
            self.follow(None)  # By the time we lead again, the policy may be another.

    def follow(self, spec: PolicySpec | None) -> None:
        if spec != self._steward.spec:
            settings = spec.inventory if spec else None
            self.exports.settings = settings
            self._steward.follow(spec)
            self._chronicle.follow(settings)
            self.exports.loop.trigger()
            if self._backups:
                self._backups.follow(has_policy=spec is not None)

    async def clear(self, spec: PolicySpec) -> None:
        """The labels and the PhysicalGPUs go. The history stays."""
        self.follow(None)
        await self._steward.clear(spec)

    async def verdicts(self, earlier: Mapping[str, ConditionResult]) -> dict[str, ConditionResult]:
        """What is not known yet stays as it was."""
        found = self._verdicts()
        if not self._settings.history_url and await self._replicas() > 1:
            advice = (
                "each would keep part of the history in its own SQLite file; scale to 1, or use PostgreSQL"
            )
            found["HistoryReady"] = ConditionResult(
                "False", "ReplicasNeedPostgreSQL", f"there are several replicas, and {advice}"
            )
        return {name: known for name, verdict in found.items() if (known := verdict or earlier.get(name))}

    def _restored(self) -> None:
        self._chronicle.upkeep.trigger()

    async def _review(self) -> None:
        if (verdicts := self._verdicts()) != self._reviewed:
            self._reviewed = verdicts
            self._changed()
        self.exports.tally.retain(lambda node, _: node in self._observer.nodes_by_name)

    async def _replicas(self) -> int:
        deployment = self._settings.pod_name and await self._client.get_or_none(self._deployment)
        return int(deployment["spec"]["replicas"]) if deployment else 1

    def _verdicts(self) -> dict[str, ConditionResult | None]:
        found = {
            "InventoryReady": self._upkeep(),
            "HistoryReady": self._history(),
            "HistoryPersistent": self._persistence(),
        }
        if self.exports.settings and self.exports.settings.exporters:
            found["ExportReady"] = self.exports.verdict()
        return found

    def _upkeep(self) -> ConditionResult:
        if (problem := self._steward.loop.problem) and problem != STARTING:
            return ConditionResult("False", "WriteFailed", problem)
        return ConditionResult("True", "Current", "PhysicalGPUs and node labels are kept up")

    def _history(self) -> ConditionResult | None:
        if (problem := self._chronicle.upkeep.problem) and problem != STARTING:
            return ConditionResult("False", "StoreUnavailable", problem)
        if self._backups and not self._backups.restoring and (unread := self._backups.unread()):
            return ConditionResult("False", "BackupUnread", " ".join(unread))
        if silent := self._chronicle.silent():
            some = "; ".join(f"{name}: {why}" for name, why in sorted(silent.items())[:_NAMED])
            return ConditionResult(
                "False", "JournalsUnread", f"nodes whose journal cannot be read: {len(silent)}; {some}"
            )
        store = "PostgreSQL" if self._settings.history_url else "SQLite"
        return (
            ConditionResult("True", "Recording", f"the history is in {store}")
            if self._chronicle.scribe.cluster
            else None
        )

    def _persistence(self) -> ConditionResult | None:
        if self._settings.history_persistent:
            return ConditionResult("True", "Persistent", "the history and the outbox outlive the controller")
        if self._backups and self._copy_old_history:
            return self._backups.verdict()
        message = (
            "the history and the outbox are not on persistent storage, so a new controller pod has only "
            "what the nodes' journals still hold; set the chart's history.backup.enabled, "
            "history.persistence.enabled or history.postgres.secret"
        )
        return ConditionResult("False", "Ephemeral", message, transient=True)
