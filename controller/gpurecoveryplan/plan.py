"""Parses a GPURecoveryPlan, and names the work and the Jobs of its events."""

from dataclasses import dataclass

from pydantic import ValidationError

from gpuyard.api.gpurecoveryplan.crd import RecoveryEvent, RecoverySpec, RecoveryStatus
from gpuyard.controller.gpurecoveryplan.events import attempt_revision
from gpuyard.controller.maintenance.jobs import job_name
from gpuyard.controller.maintenance.unreadable import UnreadableResource
from gpuyard.domain.unreadable import unreadable_reason
from gpuyard.kube.kinds import GPU_RECOVERY_PLAN
from gpuyard.kube.objects import GenericObject
from gpuyard.vendors.maintenance import RecoveryProvider
from gpuyard.vendors.maintenance_lookup import recovery_providers


@dataclass(frozen=True)
class RecoveryPlan:
    item: GenericObject
    spec: RecoverySpec
    status: RecoveryStatus

    @property
    def name(self) -> str:
        return self.item["metadata"]["name"]

    @property
    def provider(self) -> RecoveryProvider:
        return recovery_providers()[self.spec.default_reset_type]

    def owner(self, event: RecoveryEvent) -> str:
        return f"recovery/{self.name}/{event.id}"

    def preflight_job(self, event: RecoveryEvent) -> str:
        return job_name(f"recovery-check-{event.id}", self.name, attempt_revision(event))

    def recovery_job(self, event: RecoveryEvent) -> str:
        return job_name(f"recovery-{event.id}-{event.retry_count + 1}", self.name, attempt_revision(event))


def parse_plan(item: GenericObject) -> RecoveryPlan | UnreadableResource:
    try:
        spec = RecoverySpec.model_validate(item["spec"])
        return RecoveryPlan(item, spec, RecoveryStatus.model_validate(item.get("status", {})))
    except ValidationError as error:  # Only another release's CRD admits such an object.
        owner = f"recovery/{item['metadata']['name']}"
        return UnreadableResource(GPU_RECOVERY_PLAN, item, owner, unreadable_reason(error))
