"""Works out the Events that tell pods of their GPUs' faults."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpuyard.api.health import Action
from gpuyard.api.pod_events import PodEventReason
from gpuyard.domain.digest import digest
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.kubeletplugin.pods.recent_consumers import Consumer
from gpuyard.kubeletplugin.state import NodeState

_UNRESPONSIVE = (UnavailableReason.LOST, UnavailableReason.HUNG)


class PodEvent(NamedTuple):
    pod: str
    """The pod's `namespace/name`."""
    uid: str
    reason: PodEventReason
    message: str
    """What has happened, without the advice that belongs to the reason."""
    about: tuple[object, ...]
    """What sets the Event apart from the pod's others with that reason."""

    @property
    def key(self) -> str:
        """Every agent works out the same key for the same Event."""
        return digest(self.uid, self.reason, self.about)


def unresponsive_gpus(state: NodeState) -> list[str]:
    """Return the PCI addresses of the GPUs that are lost or hung."""
    return [
        gpu.address
        for gpus in state.gpus.values()
        for gpu in gpus
        if gpu.problem and gpu.problem.kind in _UNRESPONSIVE
    ]


def fault_events(
    state: NodeState,
    consumers: Iterable[Consumer],
    unresponsive_since: Mapping[str, float],
    detection_seconds: float,
) -> Iterator[PodEvent]:
    """Yield an Event for each pod and each present fault that affects it.

    A health check may find a fault `detection_seconds` after it began, when its pod has already ended.
    """
    for consumer in consumers:
        if not consumer.uid:
            continue
        gpu = consumer.gpu
        faults = [fault for fault in state.faults_of(gpu) if consumer.has(gpu.address, fault.device)]
        problems = [
            # A driver reports an Xid at once.
            (fault.id, f"has a fault: {fault.message}", fault.since - (0 if fault.xid else detection_seconds))
            for fault in faults
        ]
        # A fault that calls for a reboot, such as falling off the bus, already says why the GPU is silent.
        is_explained = any(fault.action is Action.REBOOT for fault in faults)
        if gpu.problem and gpu.address in unresponsive_since and not is_explained:
            kind = gpu.problem.kind
            earliest = unresponsive_since[gpu.address] - detection_seconds
            problems.append((kind, f"is {kind.lower()}: {gpu.problem.message}", earliest))
        for fault_id, problem, earliest in problems:
            if not consumer.was_there_at(earliest):
                continue
            if consumer.ended is None:
                verdict = "The GPU is at fault, and not the pod's program."
            else:
                verdict = (
                    "The pod ended at about that time. If it failed, suspect the GPU and not its program."
                )
            message = f"GPU {consumer.slot} of {state.name} {problem}. {verdict}"
            about = (consumer.slot, fault_id)
            yield PodEvent(consumer.device.pod, consumer.uid, PodEventReason.FAULT, message, about)
