"""Reads the serials of the GPUs that one pod sees, labels the pod's node with them, and exports them."""

import asyncio
import logging
import random
import time
from collections.abc import Mapping
from http import HTTPStatus

from gpuyard.api.errors import GpuyardError
from gpuyard.domain import serials
from gpuyard.domain.journal import UNKNOWN_MACHINE, machine_id
from gpuyard.inventory.gpuid.rate_limit import RateLimiter
from gpuyard.inventory.gpuid.settings import GpuidSettings
from gpuyard.inventory.serial_records import SerialBatch
from gpuyard.inventory.sinks.sink import Sink, log_completed, redact_unexpected_errors
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE
from gpuyard.kube.objects import Node
from gpuyard.kube.streams import PodStreams
from gpuyard.runtime.threads import call_in_daemon_thread
from gpuyard.vendors.nvidia.hardware.capture import document, parser

log = logging.getLogger(__name__)

_COMMAND = ("/bin/sh", "-c", "nvidia-smi -q -x")
_FIELD_MANAGER = "gpuid"
_PATCH_RETRY_SECONDS = (2, 4, 8, 16)
_PERMANENT_FAILURES = (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.NOT_FOUND)


class SerialReader:
    def __init__(
        self, settings: GpuidSettings, client: Client, rate_limiter: RateLimiter, sink: Sink
    ) -> None:
        self._settings = settings
        self._client = client
        self._rate_limiter = rate_limiter
        self._sink = sink
        self.unsent: dict[str, SerialBatch] = {}
        """By pod UID. A retry sends the very same batch, so that a sink can recognize a duplicate."""

    async def read(self, uid: str, name: str, node: str) -> bool:
        """Make one attempt, and return whether there were any serials to export."""
        settings = self._settings
        try:
            async with asyncio.timeout(settings.timeout):
                batch = self.unsent.get(uid) or await self._read_and_label(name, node)
                if not batch:
                    return False
                self.unsent[uid] = batch
                with redact_unexpected_errors():
                    await call_in_daemon_thread(self._sink.send, [batch])
        except TimeoutError:
            raise GpuyardError(f"it took more than TIMEOUT, {settings.timeout:g} s") from None
        log_completed(self.unsent.pop(uid), settings.exporter)
        return True

    async def _read_and_label(self, name: str, node: str) -> SerialBatch | None:
        settings = self._settings
        await self._rate_limiter.wait()
        pod = PodStreams(self._client, settings.namespace, name)
        output = await pod.exec(settings.container, _COMMAND, document.MAX_BYTES)
        try:
            pairs = await call_in_daemon_thread(parser.raw_serials, output)
        except GpuyardError as error:
            raise GpuyardError(f"the output of nvidia-smi in {pod}: {error}") from None
        if not pairs:
            return None
        labelled = await self._label_with_retries(node, serials.serial_labels(pairs))
        if any(not serial for _, serial in pairs):
            log.warning("a GPU with no serial is not exported", extra={"node": node})
        machine = machine_id(labelled.get("spec", {}).get("providerID")) or UNKNOWN_MACHINE
        batch = SerialBatch(
            settings.cluster, node, machine, f"{settings.namespace}/{name}", pairs, time.time()
        )
        return batch if batch.record_count else None

    async def _label_with_retries(self, node: str, wanted: Mapping[str, str]) -> Node:
        for delay in _PATCH_RETRY_SECONDS:
            try:
                return await self._label(node, wanted)
            except ApiError as error:
                if error.status in _PERMANENT_FAILURES:
                    raise
            await asyncio.sleep(delay * random.uniform(1, 1.1))
        return await self._label(node, wanted)

    async def _label(self, name: str, wanted: Mapping[str, str]) -> Node:
        """Make `wanted` the Node's only labels under gpuid's prefix, and return the Node as it was read."""
        path = NODE.path(name=name)
        await self._rate_limiter.wait()
        node = await self._client.get(path)
        labels = node["metadata"].get("labels", {})
        current = {key: value for key, value in labels.items() if key.startswith(serials.GPUID_LABEL_PREFIX)}
        if current != wanted:
            changes = {**dict.fromkeys(current), **wanted}  # A label that is set to None is removed.
            await self._rate_limiter.wait()
            await self._client.patch(path, {"metadata": {"labels": changes}}, _FIELD_MANAGER)
        return node
