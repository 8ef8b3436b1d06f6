"""Runs the history's backup where it is turned on, and reports whether the history would survive its pod."""

import asyncio
import math
from collections.abc import Callable, Mapping

from gpuyard.controller.config import BackupMode
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.history.backup import previous_controller
from gpuyard.controller.history.backup.copies import BackupCopies

_SAVE_SECONDS = 1


class HistoryBackupReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        settings = context.settings.history_backup
        # A transfer may be of gigabytes, and each has a deadline of its own.
        super().__init__(
            context,
            "history backup",
            resync_seconds=_SAVE_SECONDS if settings else None,
            longest_wait=math.inf,
        )
        self._makes_backups = settings is not None and settings.mode is BackupMode.ON
        self._restore_handlers: list[Callable[[], None]] = []
        self._prepared = asyncio.Event()
        self._copies: BackupCopies | None = None
        if settings:
            namespace = context.installation.namespace
            self._copies = BackupCopies(
                self.client, context.database, settings, namespace, self._announce_restore
            )

    @property
    def restoring(self) -> bool:
        """Whether earlier backups may still have to be added to the database."""
        return self._copies is not None and self._copies.restoring

    def on_restore(self, handler: Callable[[], None]) -> None:
        """Call `handler` when a backup has been added to the database, and when `restoring` ends."""
        self._restore_handlers.append(handler)

    def unrestored_backups(self) -> list[str]:
        """Return a sentence for each backup that has history which the database may lack."""
        return self._copies.unrestored() if self._copies else []

    async def prepare(self) -> None:
        settings = self.context.settings.history_backup
        if settings and self._makes_backups:
            namespace = self.context.installation.namespace
            await previous_controller.copy_history(self.client, self.context.database, settings, namespace)
        self._prepared.set()

    def readiness_problems(self) -> list[str]:
        return [] if self._prepared.is_set() else ["history: copying that of the old controller"]

    async def run(self) -> None:
        await self._prepared.wait()
        if self._copies is None:
            await super().run()
            return
        self._copies.start()
        try:
            await super().run()
        finally:
            await self._copies.stop()

    async def reconcile(self) -> None:
        if self._copies:
            await self._copies.restore_and_save(has_policy=self.cache.policy.spec is not None)

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        return {"HistoryPersistent": self._persistence()}

    def _announce_restore(self) -> None:
        for handler in self._restore_handlers:
            handler()

    def _persistence(self) -> ConditionResult | None:
        if self.context.settings.history_persistent:
            return ConditionResult("True", "Persistent", "the history and the outbox outlive the controller")
        if self._copies and self._makes_backups:
            return self._copies.condition(self.failure)
        message = (
            "the history and the outbox are not on persistent storage, so a new controller pod has only "
            "what the nodes' journals still hold; set the chart's history.backup.enabled, "
            "history.persistence.enabled or history.postgres.secret"
        )
        return ConditionResult("False", "Ephemeral", message, transient=True)
