"""Reads one pod's GPUs, labels its node and exports the serials."""

import asyncio
import logging
import random
import time
from collections.abc import Mapping
from http import HTTPStatus

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.domain import serials
from gpuyard.domain.journal import UNKNOWN_MACHINE, machine_id
from gpuyard.inventory.gpuid.rate_limit import RateLimiter
from gpuyard.inventory.gpuid.settings import GpuidSettings
from gpuyard.inventory.serial_records import SerialBatch
from gpuyard.inventory.sinks.sink import Sink, log_completed, redact_unexpected_errors
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE
from gpuyard.kube.streams import PodStreams
from gpuyard.runtime.threads import call_in_daemon_thread
from gpuyard.vendors.nvidia.hardware.capture import document, parser

log = logging.getLogger(__name__)

_COMMAND = ("/bin/sh", "-c", "nvidia-smi -q -x")
_MANAGER = "gpuid"
_PATCH_PAUSES = (2, 4, 8, 16)
_HOPELESS = (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.NOT_FOUND)


class SerialReader:
    def __init__(self, settings: GpuidSettings, client: Client, throttle: RateLimiter, sink: Sink) -> None:
        self._settings = settings
        self._client = client
        self._throttle = throttle
        self._sink = sink
        self.unsent: dict[str, SerialBatch] = {}
        """By pod UID. A retry sends the same again, so that a sink which did take it sees a duplicate."""

    async def read(self, uid: str, name: str, node: str) -> bool:
        """Whether anything was exported."""
        settings = self._settings
        try:
            async with asyncio.timeout(settings.timeout):
                if not (batch := self.unsent.get(uid) or await self._batch(name, node)):
                    return False
                self.unsent[uid] = batch
                with redact_unexpected_errors():
                    await call_in_daemon_thread(self._sink.send, [batch])
        except TimeoutError:
            raise GpuyardError(f"it took more than TIMEOUT, {settings.timeout:g} s") from None
        log_completed(self.unsent.pop(uid), settings.exporter)
        return True

    async def _batch(self, name: str, node: str) -> SerialBatch | None:
        settings = self._settings
        await self._throttle.wait()
        pod = PodStreams(self._client, settings.namespace, name)
        output = await pod.exec(settings.container, _COMMAND, document.MAX_BYTES)
        try:
            pairs = await call_in_daemon_thread(parser.raw_serials, output)
        except GpuyardError as error:
            raise GpuyardError(f"the output of nvidia-smi in {pod}: {error}") from None
        if not pairs:
            return None
        body = await self._label(node, serials.serial_labels(pairs))
        if any(not serial for _, serial in pairs):
            log.warning("a GPU with no serial is not exported", extra={"node": node})
        machine = machine_id(body.get("spec", {}).get("providerID")) or UNKNOWN_MACHINE
        batch = SerialBatch(
            settings.cluster, node, machine, f"{settings.namespace}/{name}", pairs, time.time()
        )
        return batch if batch.records() else None

    async def _label(self, node: str, wanted: Mapping[str, str]) -> Json:
        for pause in _PATCH_PAUSES:
            try:
                return await self._patch(node, wanted)
            except ApiError as error:
                if error.status in _HOPELESS:
                    raise
            await asyncio.sleep(pause * random.uniform(1, 1.1))
        return await self._patch(node, wanted)

    async def _patch(self, node: str, wanted: Mapping[str, str]) -> Json:
        await self._throttle.wait()
        body = await self._client.get(path := NODE.path(name=node))
        have = {
            k: v
            for k, v in body["metadata"].get("labels", {}).items()
            if k.startswith(serials.GPUID_LABEL_PREFIX)
        }
        if have != wanted:
            await self._throttle.wait()
            await self._client.patch(
                path, {"metadata": {"labels": {**dict.fromkeys(have), **wanted}}}, _MANAGER
            )
        return body
