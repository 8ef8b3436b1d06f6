"""Keeps the labels that people put on PhysicalGPUs, since those objects go with their Node or the policy."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from gpuyard.api.gpuclass.names import MPS, SHARING_LABEL, TIME_SLICING
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.names import DOMAIN, INTEGRATED
from gpuyard.api.physicalgpu.names import NODE_KEY
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.machine_identity import origin_fields, was_written_here
from gpuyard.kubeletplugin.storage.versioned_json import typed
from gpuyard.vendors.registry import VENDORS

log = logging.getLogger(__name__)

VERSION = 1
FILE_NAME = "labels.json"

_WRITTEN_BY_AGENT = {
    *(NODE_KEY, f"{DOMAIN}/vendor", f"{DOMAIN}/device", INTEGRATED),
    *(SHARING_LABEL + TIME_SLICING, SHARING_LABEL + MPS, *MANAGED_BY),
}

Labels = Mapping[str, Mapping[str, str]]
"""The labels of each slot, by its PCI address."""


class CustomLabelStore:
    def __init__(self, path: Path, node: StateStore, machine: Collection[str]) -> None:
        self._path = path
        self._node = node
        self._origin = origin_fields(node.name, machine)
        self._saved: Labels | None = None
        self.loop = ControlLoop("custom labels", self._save, None)
        node.update(custom_labels=load(path, node.name, machine))
        node.subscribe(
            self.loop.trigger, lambda state: (state.physical_gpus, [gpu.address for gpu in state.whole_gpus])
        )

    async def _save(self) -> None:
        if (state := self._node.state).physical_gpus is None:
            return
        slots = {gpu.address for gpu in state.whole_gpus}
        current = {
            **state.custom_labels,
            **{at: _custom(entry.labels) for at, entry in state.physical_gpus.items()},
        }
        # A slot that is not listed may have a card of a vendor that the policy leaves out for now.
        sees_all = state.scanned and set(VENDORS) <= set(state.config.vendors)
        current = {at: labels for at, labels in current.items() if labels and (at in slots or not sees_all)}
        self._node.update(custom_labels=current)
        if current != self._saved and (current or self._path.exists()):
            await asyncio.to_thread(
                versioned_json.write, self._path, VERSION, {**self._origin, "slots": current}
            )
        self._saved = current


def load(path: Path, node: str, machine: Collection[str]) -> Labels:
    try:
        document = versioned_json.read(path, VERSION) or {"slots": {}}
        if not was_written_here(document, node, machine):  # It came with a disk image.
            return {}
        return {
            address: {key: typed(value, str) for key, value in typed(labels, dict).items()}
            for address, labels in typed(document.get("slots"), dict).items()
        }
    except versioned_json.UnreadableFileError as error:
        log.warning(
            "%s cannot be used: %s; it is kept as %s", path, error, versioned_json.set_aside(path).name
        )
        return {}


def _custom(labels: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key not in _WRITTEN_BY_AGENT}
