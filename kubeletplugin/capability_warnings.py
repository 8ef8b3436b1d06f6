"""Reports what the node or the cluster lacks, such as a feature gate or a driver file."""

from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder


class CapabilityWarnings:
    """Each warning is recorded as an Event once, and stays in the node's state for as long as it is true."""

    def __init__(self, store: StateStore, events: EventRecorder) -> None:
        self._store = store
        self._events = events

    def set(self, reason: str, message: str | None) -> None:
        """With no message, the warning is cleared."""
        warnings = dict(self._store.state.capability_warnings)
        previous = warnings.pop(reason, None)
        if message:
            warnings[reason] = message
            if message != previous:
                self._events.warning(reason, message)
        self._store.update(capability_warnings=warnings)
