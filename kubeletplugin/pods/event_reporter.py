"""Records Events on the pods whose GPUs have faults or errors."""

import asyncio
import time
from collections import Counter
from pathlib import Path
from typing import Any

from gpuyard.api.pod_events import ADVICE
from gpuyard.domain.health import DriverEvent
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution, pod_devices
from gpuyard.kubeletplugin.pods.error_events import SETTLE_SECONDS, DriverErrors
from gpuyard.kubeletplugin.pods.fault_events import PodEvent, fault_events, unresponsive_gpus
from gpuyard.kubeletplugin.pods.process_owner import process_owner
from gpuyard.kubeletplugin.pods.recent_consumers import RecentConsumers
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.versioned_json import typed
from gpuyard.runtime.events import EventRecorder, pod_reference

VERSION = 1
FILE_NAME = "pod-events.json"

# By default, the API server keeps an Event for an hour. An error that recurs after that is recorded again.
_REPEAT_SECONDS = 3600
MAX_ERROR_EVENTS_PER_POD = 10
"""A pod gets at most this many Events about errors in an hour. Those about faults do not count."""
_MAX_UNSENT = 1000
_MIN_PAUSE_SECONDS = 0.1


class PodEventReporter:
    """An Event's name follows from its pod and its cause, so the API server refuses a second one.

    The server forgets Events long before a fault may end, so a file also lists those about present faults.
    """

    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        events: EventRecorder,
        attribution: GpuAttribution,
        kubelet_loop: ControlLoop,
    ) -> None:
        """`kubelet_loop` lists the pods' devices."""
        self._store = store
        self._events = events
        self._attribution = attribution
        self._kubelet_loop = kubelet_loop
        self._path = settings.state_dir / FILE_NAME
        self._detection_seconds = settings.scan_interval + settings.host.driver_timeout
        self._recent = RecentConsumers()
        self._errors = DriverErrors(lambda event: process_owner(settings.host, event.process, event.occurred))
        self._unresponsive_since: dict[str, float] = {}
        self._reported_faults: set[str] | None = None
        """The keys of the Events about present faults. It is None until the file has been read."""
        self._saved: set[str] = set()
        self._reported_errors: dict[str, tuple[str, float]] = {}
        """The pod's UID and the time of each recent Event about an error, by its key."""
        self._unsent_errors: list[PodEvent] = []
        longest_wait = kubelet_loop.longest_wait + settings.api_timeout
        self.loop = ControlLoop("pod events", self._reconcile, None, longest_wait, redact_errors=True)
        store.subscribe(self._observe, _inputs)

    def on_driver_event(self, event: DriverEvent) -> None:
        if self._store.state.is_leader and self._errors.add(event, time.time()):
            # A pod that fails as it starts would end before the kubelet is next asked.
            self._kubelet_loop.trigger()
            self.loop.trigger_after(SETTLE_SECONDS)

    def _observe(self) -> None:
        """This follows every change, so that no pod is missed while the loop waits for the API server."""
        state = self._store.state
        now = time.time()
        self._recent.update(state, self._attribution.gpus_in_use(state), now)
        self._unresponsive_since = {
            address: self._unresponsive_since.get(address, now) for address in unresponsive_gpus(state)
        }
        if state.faults or self._unresponsive_since or self._reported_faults:
            self.loop.trigger()

    async def _reconcile(self) -> None:
        if not self._store.state.is_leader:
            return
        await self._judge_errors()
        await self._report_faults()
        while self._unsent_errors:
            await self._record(self._unsent_errors[0])
            del self._unsent_errors[0]
        await self._save()

    async def _judge_errors(self) -> None:
        due = self._errors.next_due
        now = time.time()
        if due is not None and not 0 < due - now <= SETTLE_SECONDS:
            # Nobody is blamed for being a GPU's only pod on the strength of an old list.
            await self._kubelet_loop.run_and_wait()
            for event in self._errors.take_due(self._store.state, self._recent.consumers, now):
                self._queue_error(event, now)
        due = self._errors.next_due
        if due is not None:
            self.loop.trigger_after(min(max(due - time.time(), _MIN_PAUSE_SECONDS), SETTLE_SECONDS))

    def _queue_error(self, event: PodEvent, now: float) -> None:
        self._reported_errors = {
            key: (uid, moment)
            for key, (uid, moment) in self._reported_errors.items()
            if abs(now - moment) < _REPEAT_SECONDS
        }
        counts = Counter(uid for uid, _ in self._reported_errors.values())
        has_room = counts[event.uid] < MAX_ERROR_EVENTS_PER_POD and len(self._unsent_errors) < _MAX_UNSENT
        if has_room and event.key not in self._reported_errors:
            self._reported_errors[event.key] = event.uid, now
            self._unsent_errors.append(event)

    async def _report_faults(self) -> None:
        if self._reported_faults is None:
            self._saved = await asyncio.to_thread(load_reported, self._path)
            self._reported_faults = set(self._saved)
        state = self._store.state
        events = fault_events(
            state, self._recent.consumers, self._unresponsive_since, self._detection_seconds
        )
        wanted = {event.key: event for event in events}
        if _knows_all_pods(state):
            self._reported_faults &= wanted.keys()
        for key, event in wanted.items():
            if key not in self._reported_faults:
                await self._record(event)
                self._reported_faults.add(key)

    async def _record(self, event: PodEvent) -> None:
        message = f"{event.message} {ADVICE[event.reason]}"
        await self._events.warn_once(event.reason, message, pod_reference(event.pod, event.uid), event.key)
        self.loop.report_progress()

    async def _save(self) -> None:
        keys = set(self._reported_faults or ())
        if keys != self._saved:
            await asyncio.to_thread(save_reported, self._path, keys)
            self._saved = keys


def _inputs(state: NodeState) -> object:
    faults = (state.faults, state.card_faults)
    return state.is_leader, faults, state.gpus, state.usage, state.unlisted_devices, state.pods


def _knows_all_pods(state: NodeState) -> bool:
    """Until then, an Event that is not wanted at the moment may still be about a present pod and fault."""
    if not (state.scanned and state.usage):
        return False
    pods = {device.pod for device in pod_devices(state)}
    # The pods of a claim that the kubelet does not list are found a moment later.
    return pods <= state.pods.keys() and bool(pods or not state.claims)


def load_reported(path: Path) -> set[str]:
    return versioned_json.load(path, VERSION, _decode) or set()


def save_reported(path: Path, keys: set[str]) -> None:
    versioned_json.write(path, VERSION, {"events": sorted(keys)})


def _decode(document: dict[str, Any]) -> set[str]:
    return {typed(key, str) for key in typed(document.get("events"), list)}
