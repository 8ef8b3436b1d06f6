"""Finds the GPUs that have failed a validation. A card that computes wrongly shows no other sign."""

from collections.abc import Iterator

from gpuyard.api.health import Action
from gpuyard.api.maintenance import VALIDATION_ANNOTATION
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.gpuremediation.cards import LocatedGpu
from gpuyard.controller.gpuremediation.escalation import RECURRENCE_SECONDS
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.validation_run import last_validation
from gpuyard.domain.digest import digest
from gpuyard.domain.reported_faults import ReportedFault

KIND = "FailedValidation"


def failed_slots(snapshot: FleetSnapshot) -> Iterator[PhysicalGpuView]:
    for name, node in snapshot.nodes.items():
        # The key is absent unless a GPU has failed, and parsing every node's annotation would be slow.
        if "failedGpus" in node.annotations.get(VALIDATION_ANNOTATION, ""):
            yield from snapshot.gpus_at(name, last_validation(node).failed_gpus)


def failed_validation(found: LocatedGpu, now: float) -> ReportedFault | None:
    """Return this card's failure in its node's last validation, as a fault.

    An ended remediation is kept for as long as a failure counts, so a failure starts only one.
    """
    record = last_validation(found.node)
    gpu = found.gpu
    if gpu.address not in record.failed_gpus or now - record.time > RECURRENCE_SECONDS:
        return None
    for result in record.gpus:
        if (result.address, result.card) == (gpu.address, gpu.uuid or gpu.serial):
            message = f"it failed its validation: {result.message}"
            return ReportedFault(digest(record.token, gpu.address), KIND, message, record.time, Action.RESET)
    return None
