"""Says things to the operator twice: in the log, and as an Event on the Node."""

import asyncio
import logging
import time
from collections import deque
from datetime import UTC, datetime
from http import HTTPStatus

from gpuyard.kube.client import ApiError, Client, Json
from gpuyard.kubeletplugin.chore import Chore

log = logging.getLogger(__name__)

_MAX_PENDING = 100
_MAX_MESSAGE = 1024


class Events:
    """`note` and `warn` never wait, and may be called from any thread."""

    def __init__(self, node_name: str, client: Client) -> None:
        self._node_name = node_name
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._pending: deque[Json] = deque(maxlen=_MAX_PENDING)
        self.chore = Chore("events", self._send, None, waits=client.timeout)

    def note(self, reason: str, message: str) -> None:
        log.info("%s", message, extra={"reason": reason})
        self._queue("Normal", reason, message)

    def warn(self, reason: str, message: str) -> None:
        log.warning("%s", message, extra={"reason": reason})
        self._queue("Warning", reason, message)

    def _queue(self, kind: str, reason: str, message: str) -> None:
        now, node = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"), self._node_name
        self._pending.append(
            {
                "metadata": {"name": f"{node[:200].rstrip('-.')}.{time.time_ns():x}"},
                # `kubectl describe node` looks for the name in place of the UID, as the kubelet writes it.
                "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
                "source": {"component": "gpuyard-agent", "host": node},
                "type": kind,
                "reason": reason,
                "message": message[:_MAX_MESSAGE],
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.chore.wake)

    async def _send(self) -> None:
        if not self._pending:
            return
        event = self._pending.popleft()
        try:
            await self._client.create("/api/v1/namespaces/default/events", event)
        except ApiError as error:
            if not error.status or error.status >= HTTPStatus.TOO_MANY_REQUESTS:
                self._pending.appendleft(event)
                raise
            log.warning("dropped an Event: %s", error)
        self.chore.wake()
