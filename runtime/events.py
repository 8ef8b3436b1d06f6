"""Records Kubernetes Events, and logs each of them too."""

import asyncio
import logging
import time
from collections import deque

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client, timestamp
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import EVENT

log = logging.getLogger(__name__)

_MAX_PENDING = 100
_MAX_MESSAGE_BYTES = 1024
_MAX_INSTANCE_LENGTH = 128
# An Event about a cluster-scoped object must be in `default` or `kube-system`. Some of ours name users'
# pods, and `default` may be readable by other users.
_NAMESPACE = "kube-system"


def node_reference(name: str) -> Json:
    # `kubectl describe node` looks for the name in place of the UID, as the kubelet writes it.
    return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}


class EventRecorder:
    """`normal` and `warning` never block, and any thread may call them. Subjects are cluster-scoped."""

    def __init__(self, client: Client, source: Json, subject: Json | None = None) -> None:
        self._source = source
        self._subject = subject
        self._client = client
        self._event_loop = asyncio.get_running_loop()
        self._pending: deque[Json] = deque(maxlen=_MAX_PENDING)
        self.loop = ControlLoop("events", self._send, None, longest_wait=client.timeout)

    def normal(self, reason: str, message: str, subject: Json | None = None) -> None:
        log.info("%s", message, extra={"reason": reason})
        self._queue("Normal", reason, message, subject or self._subject)

    def warning(self, reason: str, message: str, subject: Json | None = None) -> None:
        log.warning("%s", message, extra={"reason": reason})
        self._queue("Warning", reason, message, subject or self._subject)

    def _queue(self, event_type: str, reason: str, message: str, subject: Json | None) -> None:
        assert subject
        now = timestamp()
        self._pending.append(
            {
                "metadata": {"name": f"{subject['name'][:200].rstrip('-.')}.{time.time_ns():x}"},
                "involvedObject": subject,
                "source": self._source,
                "type": event_type,
                "reason": reason,
                "message": message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore"),
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
                # Only an Event with these four fields may be outside `default`.
                "eventTime": now.replace("Z", ".000000Z"),
                "action": reason,
                "reportingComponent": self._source["component"],
                "reportingInstance": (self._source.get("host") or self._source["component"])[
                    :_MAX_INSTANCE_LENGTH
                ],
            }
        )
        if not self._event_loop.is_closed():
            self._event_loop.call_soon_threadsafe(self.loop.trigger)

    async def _send(self) -> None:
        if not self._pending:
            return
        event = self._pending.popleft()
        try:
            await self._client.create(EVENT.path(_NAMESPACE), event)
        except ApiError as error:
            if error.retryable:
                self._pending.appendleft(event)
                raise
            log.warning("an Event was dropped, because the API server refused it: %s", error)
        self.loop.trigger()
