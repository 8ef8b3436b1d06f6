"""Parses a GPUFirmwareUpdate, and names its work and its Jobs."""

from dataclasses import dataclass

from pydantic import ValidationError

from gpuyard.api.gpufirmwareupdate.crd import (
    IMMUTABLE_WHILE_RUNNING,
    FirmwareSpec,
    FirmwareState,
    FirmwareStatus,
)
from gpuyard.controller.maintenance.jobs import job_name
from gpuyard.controller.maintenance.unreadable import UnreadableResource
from gpuyard.domain.digest import digest
from gpuyard.domain.unreadable import unreadable_reason
from gpuyard.kube.kinds import GPU_FIRMWARE_UPDATE
from gpuyard.kube.objects import GenericObject


@dataclass(frozen=True)
class FirmwareUpdate:
    item: GenericObject
    spec: FirmwareSpec
    revision: str
    status: FirmwareStatus
    """It is empty if the stored one is of another revision, so that the update starts anew."""

    @property
    def owner(self) -> str:
        return owner_of(self.item)

    @property
    def has_ended(self) -> bool:
        return self.status.state in (FirmwareState.COMPLETED, FirmwareState.ERROR)

    @property
    def preflight_job(self) -> str:
        return job_name(f"{self.item['metadata']['name']}-fwcheck", self.revision)

    def flash_job(self, node: str) -> str:
        return job_name(f"{self.item['metadata']['name']}-fwupdate-{node}", self.revision)


def owner_of(item: GenericObject) -> str:
    return f"firmware/{item['metadata']['name']}"


def parse_update(item: GenericObject) -> FirmwareUpdate | UnreadableResource:
    try:
        status = FirmwareStatus.model_validate(item.get("status", {}))
        spec = FirmwareSpec.model_validate(item["spec"])
    except ValidationError as error:  # Only another release's CRD admits such an object.
        return UnreadableResource(GPU_FIRMWARE_UPDATE, item, owner_of(item), unreadable_reason(error))
    revision = digest(item["metadata"]["uid"], [item["spec"].get(name) for name in IMMUTABLE_WHILE_RUNNING])
    return FirmwareUpdate(item, spec, revision, status if status.revision == revision else FirmwareStatus())
