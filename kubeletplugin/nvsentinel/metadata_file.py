"""Keeps `gpu_metadata.json` current. NVSentinel looks up the node's GPUs, NVLinks and NICs in that file."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.timestamps import timestamp
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.kubeletplugin.storage.atomic import publish_file
from gpuyard.kubeletplugin.storage.versioned_json import MAX_BYTES

log = logging.getLogger(__name__)

VERSION = "1.0"

# Links come up and NICs are renamed without a change to any GPU, so the file is also refreshed on a timer.
_RECHECKS_PER_REFRESH = 12
_DRIVER_TIMEOUTS_PER_REFRESH = 30
_DEBOUNCE_SECONDS = 0.1


class MetadataFile:
    def __init__(self, settings: Settings, store: StateStore, hardware: Collection[VendorHardware]) -> None:
        self.path = settings.inventory.metadata_path
        """None if the file is not wanted."""
        self.completed = 0.0
        """When the metadata was last collected."""
        self.failures: Counter[str] = Counter()
        """How often each command of the vendor's tool has failed."""
        self._store = store
        self._hardware = hardware
        self._failing_commands: Collection[str] = ()
        interval = settings.recheck_interval * _RECHECKS_PER_REFRESH if self.path else None
        longest_wait = settings.host.driver_timeout * _DRIVER_TIMEOUTS_PER_REFRESH
        self.loop = ControlLoop("metadata file", self._reconcile, interval, longest_wait)
        store.subscribe(
            partial(self.loop.trigger_after, _DEBOUNCE_SECONDS), lambda state: (state.is_leader, state.gpus)
        )

    async def _reconcile(self) -> None:
        if not (self.path and self._store.state.is_leader):
            return
        for hardware in self._hardware:
            gpus = self._store.state.gpus.get(hardware.profile.vendor, ())
            metadata = await hardware.backend.collect_metadata(gpus)
            if not metadata:
                continue  # While the driver is down the file stays, since that is when NVSentinel needs it.
            self.failures.update(metadata.failed)
            for command in set(metadata.failed) - set(self._failing_commands):
                log.warning("%s may be incomplete, because `%s` failed", self.path, command)
            self._failing_commands = metadata.failed
            document = {
                "version": VERSION,
                "timestamp": timestamp(),
                "node_name": self._store.name,
                **metadata.fields,
            }
            await asyncio.to_thread(_write_if_better, self.path, document, is_partial=bool(metadata.failed))
            self.completed = time.time()


def _write_if_better(path: Path, document: Json, *, is_partial: bool) -> None:
    """Keep the existing file if only the timestamp would change, or if it says more about the same GPUs."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError), path.open("rb") as file:
        existing = json.loads(file.read(MAX_BYTES))
        if existing | {"timestamp": document["timestamp"]} == document:
            return
        if (
            is_partial
            and _has_topology(existing)
            and _driver_and_gpus(existing) == _driver_and_gpus(document)
        ):
            return
    try:
        publish_file(path, json.dumps(document, indent=2).encode() + b"\n")
    except OSError as error:
        raise GpuyardError(f"cannot write {path}: {error.strerror}; set --output-path") from None
    log.info("wrote %s", path)


def _has_topology(document: Json) -> bool:
    return "nic_topology" in document or any(gpu["numa_node"] >= 0 for gpu in document["gpus"])


def _driver_and_gpus(document: Json) -> object:
    return document["driver_version"], [(gpu["uuid"], gpu["pci_address"]) for gpu in document["gpus"]]
