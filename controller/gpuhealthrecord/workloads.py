"""Finds the workloads that had a card when an incident began, and tells one that is blamed."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpuhealthrecord.names import WORKLOAD_BLAMED_REASON
from gpuyard.api.gpuhealthrecord.status import HealthRecord, Incident, Workload
from gpuyard.controller.framework.context import Context
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.controller.history.reconciler import HistoryReconciler
from gpuyard.domain.healthrecord.blame import blamed_incidents, workload_digest
from gpuyard.domain.healthrecord.incidents import DAY, with_workloads
from gpuyard.inventory.history.fault_workloads import workloads_at
from gpuyard.kube.owners import Owner, top_owner, with_uid

log = logging.getLogger(__name__)

# A database that hangs must not hold up the faults that have to follow their cards.
_LOOKUP_SECONDS = 5


class _Found(NamedTuple):
    owner: Owner
    pod: str
    gpus: int


class WorkloadFinder:
    """It asks the history, because a pod that a fault has killed may be gone before the fault is reported."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._history = context.get(HistoryReconciler)
        self._database = AsyncDatabase(context.database)

    async def with_workloads(
        self, records: Mapping[str, HealthRecord], now: float
    ) -> dict[str, HealthRecord]:
        """Return the records with the workloads of as many incidents as the history can tell yet."""
        updated = dict(records)
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                for name, incident in awaiting_workloads(records, now):
                    found = await self._find(incident)
                    if found is not None:
                        workloads = [Workload(digest=digest, gpus=one.gpus) for digest, one in found.items()]
                        updated[name] = with_workloads(updated[name], incident.id, workloads)
        except (GpuyardError, TimeoutError) as error:
            log.warning(
                "the workloads of a GPU's fault are not known yet: %s", str(error) or "no answer in time"
            )
        return updated

    async def tell_newly_blamed(
        self, before: Mapping[str, HealthRecord], after: Mapping[str, HealthRecord]
    ) -> None:
        """A workload is told once of each error, and again if that returns after more than a day."""
        told = blamed_incidents(before.values())
        for key, incidents in blamed_incidents(after.values()).items():
            last_told = max((incident.start for incident in told.get(key, ())), default=0)
            new = [incident for incident in incidents if incident.start - last_told > DAY]
            if new:
                await self._tell(key[0], new)

    async def _tell(self, digest: str, incidents: Sequence[Incident]) -> None:
        """Record an Event on the workload that is blamed for these incidents, which have one error."""
        last = max(incidents, key=lambda incident: incident.start)
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                found = (await self._find(last) or {}).get(digest)
                if found is None:
                    return
                owner = await with_uid(self._context.client, found.owner, found.pod)
        except (GpuyardError, TimeoutError) as error:
            log.warning(
                "the workload %s cannot be told of its blame: %s", digest, str(error) or "no answer in time"
            )
            return
        message = (
            f"{last.errors[0]} has occurred {len(incidents)} times on different GPUs while this workload had "
            "them, so the likely cause is its program, and not the hardware"
        )
        self._context.events.warning(WORKLOAD_BLAMED_REASON, message, owner.reference())

    async def _find(self, incident: Incident) -> dict[str, _Found] | None:
        """Return the workloads by digest, or None if the history cannot tell yet."""
        cluster = self._history.cluster_id
        if not cluster:
            return None
        on_gpu = await self._database.call(
            workloads_at, self._database.database, cluster, incident.node, incident.slot, incident.start
        )
        if on_gpu is None:
            return None
        found = {}
        for pod, workload, gpus in on_gpu:
            direct = Owner.of_pod(pod, workload)
            # Our validation pods meet bad cards by design.
            if direct.namespace != self._context.installation.namespace:
                owner = await top_owner(self._context.client, direct)
                found[workload_digest(owner.namespace, owner.workload)] = _Found(owner, pod, gpus)
        return found


def awaiting_workloads(records: Mapping[str, HealthRecord], now: float) -> list[tuple[str, Incident]]:
    """Return the last day's incidents whose workloads are not known, newest first."""
    waiting = [
        (name, incident)
        for name, record in records.items()
        for incident in record.incidents
        if incident.workloads is None and now - incident.start < DAY
    ]
    return sorted(waiting, key=lambda entry: -entry[1].start)
