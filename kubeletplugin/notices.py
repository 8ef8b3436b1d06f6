"""What the node or the cluster lacks. Each is an Event once, and stays in the node's state while it holds."""

from gpuyard.daemon.events import Events
from gpuyard.kubeletplugin.state import Node


class Notices:
    def __init__(self, node: Node, events: Events) -> None:
        self._node = node
        self._events = events

    def set(self, reason: str, message: str | None) -> None:
        others = {key: text for key, text in self._node.state.notices.items() if key != reason}
        if message and message != self._node.state.notices.get(reason):
            self._events.warn(reason, message)
        self._node.update(notices=others | ({reason: message} if message else {}))
