"""Records Kubernetes Events, and logs each of them too."""

import asyncio
import logging
import time
from collections import deque
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.api.timestamps import timestamp
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import EVENT

log = logging.getLogger(__name__)

# Each eviction makes two Events, and a drain may evict hundreds of pods.
_MAX_PENDING = 1000
_MAX_MESSAGE_BYTES = 1024
_MAX_INSTANCE_LENGTH = 128
# An Event about a cluster-scoped object must be in `default` or `kube-system`. Some of ours name users'
# pods, and `default` may be readable by other users.
_NAMESPACE = "kube-system"


def node_reference(name: str) -> Json:
    # `kubectl describe node` looks for the name in place of the UID, as the kubelet writes it.
    return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}


def pod_reference(pod: str, uid: str) -> Json:
    """`pod` is a `namespace/name`."""
    namespace, _, name = pod.partition("/")
    return {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid}


class EventRecorder:
    """`normal` and `warning` never block, and any thread may call them."""

    def __init__(self, client: Client, source: Json, subject: Json | None = None) -> None:
        self._source = source
        self._subject = subject
        self._client = client
        self._event_loop = asyncio.get_running_loop()
        self._pending: deque[Json] = deque(maxlen=_MAX_PENDING)
        self.loop = ControlLoop("events", self._send, None, longest_wait=client.timeout)

    def normal(self, reason: str, message: str, subject: Json | None = None) -> None:
        log.info("%s", message, extra={"reason": reason})
        self._queue(self._event("Normal", reason, message, subject or self._subject))

    def warning(self, reason: str, message: str, subject: Json | None = None) -> None:
        log.warning("%s", message, extra={"reason": reason})
        self._queue(self._event("Warning", reason, message, subject or self._subject))

    def queue_warning_once(self, reason: str, message: str, subject: Json, key: str) -> None:
        """Like `warn_once`, for a caller that cannot wait or retry. It logs nothing."""
        self._queue(self._event("Warning", reason, message, subject, key))

    async def warn_once(self, reason: str, message: str, subject: Json, key: str) -> None:
        """Record the Event now, unless the subject has one with that key. Raise if a retry may succeed."""
        if await self._create(self._event("Warning", reason, message, subject, key)):
            about = "/".join(filter(None, (subject.get("namespace"), subject["name"])))
            log.info("%s", message, extra={"reason": reason, "object": about})

    def _event(
        self, event_type: str, reason: str, message: str, subject: Json | None, key: str | None = None
    ) -> Json:
        assert subject
        now = timestamp()
        suffix = key or f"{time.time_ns():x}"
        return {
            "metadata": {"name": f"{subject['name'][:200].rstrip('-.')}.{suffix}"},
            "involvedObject": subject,
            "source": self._source,
            "type": event_type,
            "reason": reason,
            "message": message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore"),
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
            # Only with these four fields may an Event about a cluster-scoped object be outside `default`.
            "eventTime": now.replace("Z", ".000000Z"),
            "action": reason,
            "reportingComponent": self._source["component"],
            "reportingInstance": (self._source.get("host") or self._source["component"])[
                :_MAX_INSTANCE_LENGTH
            ],
        }

    def _queue(self, event: Json) -> None:
        self._pending.append(event)
        if not self._event_loop.is_closed():
            self._event_loop.call_soon_threadsafe(self.loop.trigger)

    async def _send(self) -> None:
        if not self._pending:
            return
        event = self._pending.popleft()
        try:
            await self._create(event)
        except ApiError:
            self._pending.appendleft(event)
            raise
        self.loop.trigger()

    async def _create(self, event: Json) -> bool:
        """Return whether the Event was created, and raise only if a retry may succeed."""
        namespace = event["involvedObject"].get("namespace", _NAMESPACE)
        try:
            await self._client.create(EVENT.path(namespace), event)
        except ApiError as error:
            if error.retryable:
                raise
            if error.status != HTTPStatus.CONFLICT:  # A conflict means that the Event exists.
                log.warning("an Event was dropped, because the API server refused it: %s", error)
            return False
        return True
