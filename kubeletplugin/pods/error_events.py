"""Works out whose program is to blame for an error that leaves its GPU in service, and the Events for that.

A pod is told that its program is at fault only if the process was found in its cgroup, or if nothing points
elsewhere and no other pod had the GPU.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from gpuyard.api.health import FaultKind, XidClass
from gpuyard.api.pod_events import PodEventReason
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.text import printable
from gpuyard.kubeletplugin.pods.fault_events import PodEvent
from gpuyard.kubeletplugin.pods.process_owner import ProcessOwner
from gpuyard.kubeletplugin.pods.recent_consumers import Consumer
from gpuyard.kubeletplugin.state import NodeState

SETTLE_SECONDS = 2
"""How long an error waits for the kernel's line that names its process, and for a fault that explains it."""

_CONTAINED_ECC_XID = 94
# It says only that a program's work was removed, which also follows a kill or another program's error.
_CLEANUP_XID = 45
_FOLLOW_UP_MARK = "caused by previous Xid"
# For this long after an error of the GPU itself, programs fail through no fault of their own.
_AFTERMATH_SECONDS = 60
_MAX_WAITING_ERRORS = 256
_MAX_PROCESSES = 32
_MAX_NAME_LENGTH = 32

_ErrorKey = tuple[str, str | None, FaultKind, int | None]


@dataclass
class _Error:
    """One error with its repeats, while it waits."""

    event: DriverEvent
    seen: float
    owners: dict[int, ProcessOwner | None] = field(default_factory=dict)
    """The owner of each process that was blamed, by its ID."""
    names: dict[int, str] = field(default_factory=dict)


class DriverErrors:
    def __init__(self, find_owner: Callable[[DriverEvent], ProcessOwner | None]) -> None:
        self._find_owner = find_owner
        self._waiting: dict[_ErrorKey, _Error] = {}
        self._gpu_errors: dict[tuple[str, str | None], float] = {}
        """When each GPU or partition last had an error of its own."""

    @property
    def next_due(self) -> float | None:
        return min((error.seen + SETTLE_SECONDS for error in self._waiting.values()), default=None)

    def add(self, event: DriverEvent, now: float) -> bool:
        """Note the event, and return whether it is a new error. `xid_class` must be the policy's."""
        is_gpus_own = _is_gpus_own(event)
        if (is_gpus_own or event.xid_class is XidClass.HARDWARE) and not event.occurred:
            self._gpu_errors[event.address, event.device] = now
        if not (event.xid_class is XidClass.APPLICATION or event.kind is FaultKind.DRIVER_RESET):
            return False
        key = event.address, event.device, event.kind, event.xid
        if event.xid == _CLEANUP_XID or (_FOLLOW_UP_MARK in event.evidence and not is_gpus_own):
            self._waiting.pop(key, None)  # NVML may have reported it first, without that text.
            return False
        if event.is_duplicate and not event.process:  # It adds nothing to what the kernel's log has said.
            return False
        is_new = key not in self._waiting
        if is_new and len(self._waiting) >= _MAX_WAITING_ERRORS:
            return False
        error = self._waiting.setdefault(key, _Error(event, now))
        if not event.occurred:
            error.event = event
        process = event.process
        if process and process.pid and process.pid not in error.owners and len(error.owners) < _MAX_PROCESSES:
            # The process is looked up at once, because it is about to end.
            error.owners[process.pid] = self._find_owner(event)
            error.names[process.pid] = printable(process.name[:_MAX_NAME_LENGTH])
        return is_new

    def take_due(self, state: NodeState, consumers: Sequence[Consumer], now: float) -> list[PodEvent]:
        """Return the Events for the errors that have waited long enough, and forget those errors."""
        events: list[PodEvent] = []
        for key, error in list(self._waiting.items()):
            # The clock may have been set back.
            if abs(now - error.seen) >= SETTLE_SECONDS:
                del self._waiting[key]
                events += self._events(state, error, consumers)
        return events

    def _events(self, state: NodeState, error: _Error, consumers: Sequence[Consumer]) -> Iterator[PodEvent]:
        event = error.event
        pods = {
            (consumer.device.pod, consumer.uid): consumer
            for consumer in consumers
            if consumer.has(event.address, event.device) and consumer.was_there_at(error.seen)
        }
        pids_by_uid = {owner.pod_uid: pid for pid, owner in error.owners.items() if owner and owner.pod_uid}
        uids = {uid for _, uid in pods if uid}
        # An owner that has no part of the GPU may be an MPS server, which acts for any of its clients.
        is_settled = bool(error.owners) and all(
            owner and owner.pod_uid in uids for owner in error.owners.values()
        )
        is_alone = len(pods) == 1 and not any(error.owners.values())
        for (name, uid), consumer in pods.items():
            if not uid or state.health_problems(consumer.gpu, consumer.device.device):
                continue  # The Event for the fault says what there is to say.
            pid = pids_by_uid.get(uid)
            # The pods that have the GPU now need not be those that had it at the time of an old error.
            if pid is None and (is_settled or event.occurred):
                continue
            place = f"GPU {consumer.slot} of {state.name}"
            if _is_gpus_own(event):
                reason = PodEventReason.TRANSIENT_ERROR
                was_hit = pid is not None or is_alone or event.kind is FaultKind.DRIVER_RESET
                effect = (
                    "The pod's work on it was lost."
                    if was_hit
                    else "One program's work on it was lost, and it is not known whose."
                )
                message = f"{place} had an error that no program caused: {event.message}. {effect}"
            elif self._follows_gpu_error(consumer, error):
                continue
            elif pid is not None:
                reason = PodEventReason.APPLICATION_ERROR
                process = f"process {error.names[pid]}" if error.names[pid] else "program"
                message = (
                    f"The pod's {process} caused an error on {place}: {event.message}. The GPU has no fault."
                )
            elif is_alone:
                reason = PodEventReason.APPLICATION_ERROR
                message = (
                    f"The pod's program caused an error on {place}: {event.message}. "
                    "No other pod had the GPU, and the GPU has no fault."
                )
            else:
                reason = PodEventReason.UNATTRIBUTED_ERROR
                message = (
                    f"A program caused an error on {place}: {event.message}. "
                    "It is not known whether that was this pod's program. The GPU has no fault."
                )
            yield PodEvent(name, uid, reason, message, (consumer.slot, event.kind, event.xid))

    def _follows_gpu_error(self, consumer: Consumer, error: _Error) -> bool:
        return any(
            error.seen - moment < _AFTERMATH_SECONDS and consumer.has(address, device)
            for (address, device), moment in self._gpu_errors.items()
        )


def _is_gpus_own(event: DriverEvent) -> bool:
    """Return whether a program has to restart after the event, although it did nothing wrong."""
    return event.xid == _CONTAINED_ECC_XID or event.kind is FaultKind.DRIVER_RESET
