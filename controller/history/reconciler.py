"""Keeps the history database: has the journals read, closes the records of deleted nodes, and prunes."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from gpuyard.api.clusterpolicy.inventory import Inventory
from gpuyard.api.errors import GpuyardError
from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.controller.history.backup.reconciler import HistoryBackupReconciler
from gpuyard.controller.history.clock import HistoryClock
from gpuyard.controller.history.ingester import JournalIngester
from gpuyard.controller.history.journal_reader import IngestTarget
from gpuyard.controller.history.query_server import QueryServer
from gpuyard.inventory.history.coverage import IngestProgress
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import DEPLOYMENT, NAMESPACE

_RESYNC_SECONDS = 60
_LONGEST_DATABASE_WAIT_SECONDS = 120
_FOLLOW_UP_SECONDS = 1
_MAX_NAMED_NODES = 3
_HOUR = 3600
_DAY = 24 * _HOUR


class HistoryReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(
            context, "history", resync_seconds=_RESYNC_SECONDS, longest_wait=_LONGEST_DATABASE_WAIT_SECONDS
        )
        self._database = AsyncDatabase(context.database)
        self._clock = HistoryClock()
        self._backup = context.get(HistoryBackupReconciler)
        self._outbox_handlers: list[Callable[[], None]] = []
        self._recording_since: float | None = None
        self._replicas = 1
        self._target = IngestTarget(
            AsyncDatabase(context.database),
            HistoryWriter(context.database, "", ""),
            self._clock,
            on_exports_queued=self._announce_outbox_change,
            on_catching_up=lambda: self.loop.trigger_after(_FOLLOW_UP_SECONDS),
        )
        self._ingester = JournalIngester(context, self._target, on_node_deleted=self.loop.trigger)
        self.queries = QueryServer(context.database, self._ingester.agents, self._progress, self._clock.now)
        self.cache.policy.on_change(self._on_policy_change)
        self.cache.nodes.on_sync(self.loop.trigger)
        self._backup.on_restore(self.loop.trigger)

    @property
    def cluster_id(self) -> str:
        """The ID under which the database knows this cluster. It is empty until the database is reached."""
        return self._target.writer.cluster

    def on_outbox_change(self, handler: Callable[[], None]) -> None:
        """Call `handler` whenever the outbox may have new batches for the exporters."""
        self._outbox_handlers.append(handler)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._ingester.run())
                await super().run()
        finally:
            self._recording_since = None

    async def reconcile(self) -> None:
        spec = self.cache.policy.spec
        try:
            # Recording during a restore would export again what has already been exported.
            if spec and self.cache.nodes.has_synced and not self._backup.restoring:
                await self._count_replicas()
                await self._start_recording(spec.inventory)
                await self._close_deleted_nodes()
                await self._repeat_and_prune(spec.inventory)
        finally:
            self._ingester.loop.trigger()

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        return {"HistoryReady": self._readiness()}

    def _on_policy_change(self) -> None:
        if self.cache.policy.spec is None:
            self._recording_since = None
        self.loop.trigger()

    def _announce_outbox_change(self) -> None:
        for handler in self._outbox_handlers:
            handler()

    async def _count_replicas(self) -> None:
        settings = self.context.settings
        if settings.pod_name and not settings.history_url:
            path = DEPLOYMENT.path(self.context.installation.namespace, CONTROLLER_NAME)
            with suppress(ApiError):  # The count feeds only a warning, and recording goes on without it.
                deployment = await self.client.get_or_none(path)
                self._replicas = deployment["spec"]["replicas"] if deployment else 1

    async def _start_recording(self, inventory: Inventory) -> None:
        """Note that the history is being recorded up to now, and follow any change of the policy."""
        cluster_id = self.cluster_id or await self._read_cluster_id()
        exporters = tuple(exporter.name for exporter in inventory.exporters)
        writer = HistoryWriter(
            self.context.database, cluster_id, inventory.cluster_name or cluster_id, exporters
        )
        now = self._clock.now()
        since = min(self._recording_since or now, now)
        await self._database.call(writer.note_recording, since, now)
        self._recording_since = since
        if writer != self._target.writer:
            await self._database.call(writer.register_cluster)
            self._target.writer = writer

    async def _read_cluster_id(self) -> str:
        """The cluster is known by the UID of `kube-system`, which we may list but not get."""
        found = await self.client.list_or_none(
            NAMESPACE.path(), {"fieldSelector": "metadata.name=kube-system"}
        )
        if not found:
            raise GpuyardError(
                "the cluster has no namespace kube-system, whose UID identifies it in the history"
            )
        return found[0]["metadata"]["uid"]

    async def _close_deleted_nodes(self) -> None:
        writer = self._target.writer
        recorded_nodes = await self._database.call(writer.nodes)
        self._ingester.add_gpu_nodes(recorded_nodes)
        for name, first_seen in list(self._ingester.deleted_nodes.items()):
            await self._database.call(writer.note_unread, name, first_seen, self._clock.now())
            del self._ingester.deleted_nodes[name]
        for name in recorded_nodes:
            if self.cache.nodes.get(name) is None:
                await self._database.call(writer.retire_node, name, self._clock.now())
                self.loop.report_progress()

    async def _repeat_and_prune(self, inventory: Inventory) -> None:
        writer = self._target.writer
        await self._database.call(
            writer.enqueue_due_exports, inventory.repeat_hours * _HOUR, self._clock.now()
        )
        self._announce_outbox_change()
        has_more_to_prune = await self._database.call(
            writer.prune, self._clock.now() - inventory.retention_days * _DAY
        )
        if has_more_to_prune:
            self.loop.trigger_after(_FOLLOW_UP_SECONDS)

    def _progress(self) -> IngestProgress:
        """Say how complete the history is at this moment, which every answer to a query reports."""
        restoring = self._backup.unrestored_backups()
        if not (self._recording_since and self.cluster_id and self.cache.physical_gpus.has_synced):
            return IngestProgress(starting=True, restoring=restoring)
        catching_up, unread = self._ingester.nodes_behind()
        return IngestProgress(
            self.cluster_id,
            restoring=restoring,
            catching_up=catching_up,
            unread=unread,
            skewed=self._clock.skewed_nodes(),
        )

    def _readiness(self) -> ConditionResult | None:
        if self._replicas > 1:
            message = (
                "there are several replicas, and each would keep part of the history in its own SQLite file; "
                "scale to 1, or use PostgreSQL"
            )
            return ConditionResult("False", "ReplicasNeedPostgreSQL", message)
        if self.failure:
            return ConditionResult("False", "StoreUnavailable", self.failure)
        unrestored = self._backup.unrestored_backups()
        if unrestored and not self._backup.restoring:
            return ConditionResult("False", "BackupUnread", " ".join(unrestored))
        silent = self._ingester.silent_nodes()
        if silent:
            examples = "; ".join(
                f"{name}: {error}" for name, error in sorted(silent.items())[:_MAX_NAMED_NODES]
            )
            message = f"nodes whose journal cannot be read: {len(silent)}; {examples}"
            return ConditionResult("False", "JournalsUnread", message)
        if not self.cluster_id:
            return None
        engine = "PostgreSQL" if self.context.settings.history_url else "SQLite"
        return ConditionResult("True", "Recording", f"the history is in {engine}")
