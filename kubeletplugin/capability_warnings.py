"""What the node or the cluster lacks. Each is an Event once, and stays in the node's state while it holds."""

from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder


class CapabilityWarnings:
    def __init__(self, node: StateStore, events: EventRecorder) -> None:
        self._node = node
        self._events = events

    def set(self, reason: str, message: str | None) -> None:
        others = {key: text for key, text in self._node.state.capability_warnings.items() if key != reason}
        if message and message != self._node.state.capability_warnings.get(reason):
            self._events.warning(reason, message)
        self._node.update(capability_warnings=others | ({reason: message} if message else {}))
