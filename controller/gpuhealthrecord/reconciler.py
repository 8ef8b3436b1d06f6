"""Keeps the GPUHealthRecords in step with the faults that the agents report.

The records outlast the ClusterPolicy, as GPUCordons do, so that a new installation offers no bad card.
"""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prometheus_client import Metric
from pydantic import ValidationError

from gpuyard.api.gpuhealthrecord.names import OUT_OF_SERVICE_LABEL, record_name
from gpuyard.api.gpuhealthrecord.status import HealthRecord
from gpuyard.api.json_types import Json
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.gpuhealthrecord.observations import FleetObserver, clear_requests
from gpuyard.controller.gpuhealthrecord.workloads import WorkloadFinder, awaiting_workloads
from gpuyard.controller.history.reconciler import HistoryReconciler
from gpuyard.domain.healthrecord.faults import observe
from gpuyard.domain.healthrecord.incidents import is_blamed_on_workload
from gpuyard.domain.healthrecord.verdicts import WORKLOAD_WAIT_SECONDS, judge, keeps_card_out
from gpuyard.domain.metric_families import gauge
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import GPU_HEALTH_RECORD
from gpuyard.kube.objects import GenericObject, ObjectMeta
from gpuyard.kube.store import Store

log = logging.getLogger(__name__)

_PRUNE_SECONDS = 3600
_LONGEST_RETRY_SECONDS = 60


class StoredRecord(NamedTuple):
    metadata: ObjectMeta
    record: HealthRecord | None
    """None if the status cannot be read, as when a later release has written it."""
    clear_requests: frozenset[str]

    @classmethod
    def from_object(cls, item: GenericObject) -> "StoredRecord":
        item["metadata"].pop("managedFields", None)
        try:
            record = HealthRecord.model_validate(item["status"]) if "status" in item else None
        except ValidationError as error:
            log.warning("the GPUHealthRecord %s cannot be read: %s", item["metadata"]["name"], error)
            record = None
        return cls(item["metadata"], record, clear_requests(item) or frozenset())


class GpuHealthRecordReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "GPU health records", longest_wait=context.client.timeout * 3)
        cache = self.cache
        self.records: Store[GenericObject, StoredRecord] = cache.watch(
            GPU_HEALTH_RECORD, StoredRecord.from_object
        )
        self._observer = FleetObserver(cache)
        self._workloads = WorkloadFinder(context)
        context.get(HistoryReconciler).queries.health_record = self._for_report
        self.watch(self.records, cache.policy, self._observer.clear_requests)
        cache.physical_gpus.on_view(lambda view: self._trigger_if(self._observer.has_news(view.name)))
        cache.nodes.on_view(lambda node: self._trigger_if(self._observer.concerns_node(node)))
        cache.physical_gpus.on_sync(self.trigger)
        cache.nodes.on_sync(self.trigger)

    def is_blamed_on_workload(self, view: PhysicalGpuView) -> bool:
        """Return whether the GPU's latest incident is held against a workload. That can change later."""
        gpu = view.gpu
        stored = gpu and self.records.get(record_name(gpu.uuid, gpu.serial, view.node, gpu.address))
        return is_blamed_on_workload(stored.record if stored else None)

    async def reconcile(self) -> None:
        spec = self.cache.policy.spec
        has_synced = self.cache.physical_gpus.has_synced and self.cache.nodes.has_synced
        if not (spec and has_synced and self.cache.serves(GPU_HEALTH_RECORD)):
            return
        settings = spec.health.repeat_offenders
        now = time.time()
        stored = self._stored()
        before = _readable(stored)
        requests = {name: one.clear_requests for name, one in stored.items()}
        observed = observe(before, self._observer.observations(before), now, requests)
        await self._write_all(stored, judge(observed, settings, now))

        # The faults are written first, so that they follow their cards without waiting for the history.
        stored = self._stored()
        records = _readable(stored)
        if awaiting_workloads(records, now):
            records = judge(await self._workloads.with_workloads(records, now), settings, now)
            await self._write_all(stored, records)
        self._schedule(records, now)

    def metrics(self) -> Iterable[Metric]:
        records = _readable(self._stored()).values()
        yield gauge(
            "gpuyard_controller_repeat_offenders",
            "The number of cards that are kept out of service as repeat offenders.",
            [({}, sum(record.verdict is not None for record in records))],
        )

    def _for_report(self, gpu: Json) -> Json | None:
        stored = self.records.get(record_name(gpu.get("uuid"), gpu.get("serial"), gpu["node"], gpu["slot"]))
        return stored.record.to_report() if stored and stored.record else None

    def _stored(self) -> dict[str, StoredRecord]:
        return {one.metadata["name"]: one for one in self.records.values()}

    def _trigger_if(self, is_concerned: bool) -> None:
        if is_concerned:
            self.trigger()

    def _schedule(self, records: Mapping[str, HealthRecord], now: float) -> None:
        waiting = awaiting_workloads(records, now)
        if waiting:
            age = now - waiting[0][1].start
            self.loop.trigger_after(
                max(age / 4, 0.5) if age < WORKLOAD_WAIT_SECONDS else _LONGEST_RETRY_SECONDS
            )
        elif records:
            self.loop.trigger_after(_PRUNE_SECONDS)

    async def _write_all(
        self, stored: Mapping[str, StoredRecord], records: Mapping[str, HealthRecord]
    ) -> None:
        """One record that cannot be written does not hold up the others."""
        failure: ApiError | None = None
        for name in sorted(stored.keys() | records.keys()):
            try:
                await self._write(name, stored.get(name), records.get(name))
            except ApiError as error:
                if error.unreachable:
                    raise
                failure = failure or error
            self.loop.report_progress()
        await self._workloads.tell_newly_blamed(_readable(stored), records)
        if failure:
            raise failure

    async def _write(self, name: str, stored: StoredRecord | None, record: HealthRecord | None) -> None:
        path = GPU_HEALTH_RECORD.path(name=name)
        if stored and stored.record is None:
            return
        if record is None:
            assert stored
            await self.client.delete(path, stored.metadata)
            self.records.record_deletion({"metadata": stored.metadata})
            return
        metadata: Json = dict(stored.metadata) if stored else {"name": name}
        labels = {
            key: value for key, value in metadata.get("labels", {}).items() if key != OUT_OF_SERVICE_LABEL
        }
        if keeps_card_out(record):
            labels[OUT_OF_SERVICE_LABEL] = "true"
        if stored and record == stored.record and labels == metadata.get("labels", {}):
            return
        body = GPU_HEALTH_RECORD.manifest(name, None, {})
        body |= {"metadata": metadata | {"labels": labels}, "status": record.to_status()}
        if stored:
            self.records.record_write(await self.client.replace(path, body))
        else:
            self.records.record_write(await self.client.create(GPU_HEALTH_RECORD.path(), body))
        if record.verdict and not (stored and stored.record and stored.record.verdict):
            log.warning("the card of the record %s is a repeat offender: %s", name, record.verdict.message)


def _readable(stored: Mapping[str, StoredRecord]) -> dict[str, HealthRecord]:
    return {name: one.record for name, one in stored.items() if one.record}
