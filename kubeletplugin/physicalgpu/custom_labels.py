"""Saves the labels that users put on PhysicalGPUs, so that they come back with a recreated object.

A PhysicalGPU is deleted together with its Node or the ClusterPolicy.
"""

import asyncio
from collections.abc import Collection, Mapping
from pathlib import Path

from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.physicalgpu.desired import AGENT_LABELS
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.machine_identity import origin_fields, was_written_here
from gpuyard.kubeletplugin.storage.versioned_json import typed
from gpuyard.vendors.registry import VENDORS

VERSION = 1
FILE_NAME = "labels.json"

LabelsByAddress = Mapping[str, Mapping[str, str]]


class CustomLabelStore:
    def __init__(self, path: Path, store: StateStore, machine_ids: Collection[str]) -> None:
        self._path = path
        self._store = store
        self._origin = origin_fields(store.name, machine_ids)
        self._saved: LabelsByAddress | None = None
        self.loop = ControlLoop("custom labels", self._save, None)
        store.update(custom_labels=load(path, store.name, machine_ids))
        store.subscribe(self.loop.trigger, _labels_to_keep)

    async def _save(self) -> None:
        labels = _labels_to_keep(self._store.state)
        if labels is None:
            return
        self._store.update(custom_labels=labels)
        if labels != self._saved and (labels or self._path.exists()):
            document = {**self._origin, "slots": labels}
            await asyncio.to_thread(versioned_json.write, self._path, VERSION, document)
        self._saved = labels


def load(path: Path, node_name: str, machine_ids: Collection[str]) -> LabelsByAddress:
    def decode(document: dict[str, object]) -> LabelsByAddress:
        if not was_written_here(document, node_name, machine_ids):  # The file came with a disk image.
            return {}
        return {
            address: {key: typed(value, str) for key, value in typed(labels, dict).items()}
            for address, labels in typed(document.get("slots"), dict).items()
        }

    return versioned_json.load(path, VERSION, decode) or {}


def _labels_to_keep(state: NodeState) -> LabelsByAddress | None:
    """Return None until the PhysicalGPUs have been read."""
    if state.physical_gpus is None:
        return None
    by_address = dict(state.custom_labels)
    for address, physical_gpu in state.physical_gpus.items():
        by_address[address] = {
            key: value for key, value in physical_gpu.labels.items() if key not in AGENT_LABELS
        }
    # Labels go with a slot that is empty. While the policy leaves a vendor out, no slot is known to be.
    if state.scanned and set(VENDORS) <= set(state.config.vendors):
        occupied = {gpu.address for gpu in state.whole_gpus}
        by_address = {address: labels for address, labels in by_address.items() if address in occupied}
    return {address: labels for address, labels in by_address.items() if labels}
