"""Keeps `gpu_metadata.json` true."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.kube.client import timestamp
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.kubeletplugin.storage.atomic import publish_file
from gpuyard.kubeletplugin.storage.versioned_json import MAX_BYTES

log = logging.getLogger(__name__)

VERSION = "1.0"

# Links train and NICs are renamed with no change to any GPU.
_RESCANS = 12
_DRIVER_TIMEOUTS = 30


class MetadataFile:
    def __init__(self, settings: Settings, node: StateStore, hardware: Collection[VendorHardware]) -> None:
        self.completed = 0.0
        self.failures: Counter[str] = Counter()
        self.path = settings.inventory.metadata_path
        self._node = node
        self._hardware = hardware
        self._failed: Collection[str] = ()
        interval = settings.recheck_interval * _RESCANS if self.path else None
        self.loop = ControlLoop(
            "metadata file", self._keep, interval, settings.host.driver_timeout * _DRIVER_TIMEOUTS
        )
        node.subscribe(lambda: self.loop.trigger_after(0.1), lambda state: (state.is_leader, state.gpus))

    async def _keep(self) -> None:
        """While no driver answers, the file stays as it is: that is when faults are looked up in it."""
        if not (self.path and self._node.state.is_leader):
            return
        for own in self._hardware:
            if found := await own.backend.collect_metadata(self._node.state.gpus.get(own.profile.vendor, ())):
                self.failures.update(found.failed)
                for command in set(found.failed) - set(self._failed):
                    log.warning("%s may say less than it could, as `%s` failed", self.path, command)
                self._failed = found.failed
                head = {"version": VERSION, "timestamp": timestamp(), "node_name": self._node.name}
                await asyncio.to_thread(_write, self.path, {**head, **found.fields}, bool(found.failed))
                self.completed = time.time()


def _write(path: Path, document: Json, degraded: bool) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError), path.open("rb") as file:
        before = json.loads(file.read(MAX_BYTES))
        if before | {"timestamp": document["timestamp"]} == document:
            return
        if degraded and _is_complete(before) and _hardware(before) == _hardware(document):
            return
    try:
        publish_file(path, json.dumps(document, indent=2).encode() + b"\n")
    except OSError as error:
        raise GpuyardError(f"cannot write {path}: {error.strerror}; set --output-path") from None
    log.info("wrote %s", path)


def _is_complete(document: Json) -> bool:
    return "nic_topology" in document or any(gpu["numa_node"] >= 0 for gpu in document["gpus"])


def _hardware(document: Json) -> object:
    return document["driver_version"], [(gpu["uuid"], gpu["pci_address"]) for gpu in document["gpus"]]
