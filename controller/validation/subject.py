"""What a validation pod tests. The pod has it in an annotation, so that a new controller can judge it."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import ValidationError

from gpuyard.api.clusterpolicy.validation import Validation
from gpuyard.api.fields import Model
from gpuyard.api.names import DOMAIN
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.validation.claims import uses_dra
from gpuyard.domain.digest import digest
from gpuyard.domain.gpu import Gpu
from gpuyard.kube.objects import Pod

SUBJECT_ANNOTATION = f"{DOMAIN}/validates"


class SubjectGpu(Model):
    address: str
    vendor: str
    card: str
    """Tells the card from another that takes its slot during the test."""
    faults: tuple[str, ...]
    """The IDs of the faults that it had when the pod was created."""


class Subject(Model):
    version: Literal[1] = 1
    gpus: tuple[SubjectGpu, ...]
    out_of_service: bool
    exact: bool
    """Whether the pod gets exactly these GPUs. A device plugin may give it several parts of one."""
    stages: str
    """A digest of the policy's own stages."""

    @classmethod
    def of(cls, snapshot: FleetSnapshot, node: str, gpus: Sequence[Gpu], *, out_of_service: bool) -> Self:
        views = {view.gpu.address: view for view in snapshot.gpus(node) if view.gpu}
        vendors = {gpu.vendor for gpu in gpus}
        has_parts = any(
            gpu.sharing or (gpu.partitioning and gpu.partitioning.enabled)
            for view in views.values()
            if (gpu := view.gpu) and gpu.vendor in vendors
        )
        fields = {
            "gpus": [
                SubjectGpu(
                    address=gpu.address,
                    vendor=gpu.vendor,
                    card=card_digest(gpu),
                    faults=tuple(fault.id for fault in views[gpu.address].reported_faults),
                )
                for gpu in gpus
            ],
            "outOfService": out_of_service,
            "exact": out_of_service or uses_dra(snapshot, node) or not has_parts,
            "stages": _stages_digest(snapshot.spec.validation),
        }
        return cls.model_validate(fields)

    @classmethod
    def from_pod(cls, pod: Pod, settings: Validation) -> Self | None:
        """Return None for a pod that another release has made, or whose stages are not the policy's."""
        try:
            subject = cls.model_validate_json(
                pod["metadata"].get("annotations", {}).get(SUBJECT_ANNOTATION, "")
            )
        except ValidationError:
            return None
        return subject if subject.stages == _stages_digest(settings) else None

    @property
    def vendors(self) -> list[str]:
        return list(dict.fromkeys(gpu.vendor for gpu in self.gpus))


def card_digest(gpu: Gpu) -> str:
    return digest(gpu.vendor, gpu.uuid, gpu.serial)


def _stages_digest(settings: Validation) -> str:
    return digest([stage.model_dump(mode="json") for stage in settings.stages])
