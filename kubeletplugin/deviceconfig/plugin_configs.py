"""Reads the device plugin configs from their folder, and reports one that the node cannot follow.

The last usable config is saved, so that a restart after a bad edit takes no replica away either.
"""

import asyncio
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.domain.plugin_config import PluginConfig
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable.plugin_config import choose_config
from gpuyard.kubeletplugin.capability_warnings import CapabilityWarnings
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.atomic import remove_file
from gpuyard.kubeletplugin.storage.machine_identity import origin_fields, was_written_here
from gpuyard.kubeletplugin.storage.versioned_json import typed
from gpuyard.vendors.profile import VendorProfile

VERSION = 1
FILE_NAME = "device-plugin-config.json"
PROBLEM_REASON = "DevicePluginConfigProblem"

_MAX_FOLDER_BYTES = 2**20  # No ConfigMap is larger.
_MAX_FILES = 1024
_BYTES_AS_TEXT = "latin-1"  # Any bytes survive it, and a config may be in UTF-16.


class SavedConfig(NamedTuple):
    config: PluginConfig
    text: bytes


class PluginConfigWatcher:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        warnings: CapabilityWarnings,
        profile: VendorProfile,
        machine_ids: Collection[str],
    ) -> None:
        self._folder = settings.plugin_config_dir
        self._path = settings.state_dir / FILE_NAME
        self._store = store
        self._warnings = warnings
        self._profile = profile
        self._origin = origin_fields(store.name, machine_ids)
        self._usable = self._saved = load(self._path, profile, store.name, machine_ids)
        interval = settings.recheck_interval if self._folder else None
        self.loop = ControlLoop("device plugin config", self._reconcile, interval)
        # Both are in the state before any loop runs, so that the first devices are already the right ones.
        store.update(last_plugin_config=self._saved.config if self._saved else None)
        self._read_configs()
        store.subscribe(self.loop.trigger, self._view)

    def _view(self, state: NodeState) -> object:
        label = state.labels.get(self._profile.plugin_config_label or "")
        return label, self._is_served(state), state.is_leader

    def _is_served(self, state: NodeState) -> bool:
        vendor = self._profile.vendor
        return state.mode_of(vendor) in (Mode.DP, Mode.DRA) and bool(state.gpus.get(vendor))

    def _read_configs(self) -> None:
        if self._folder and (texts := read_folder(self._folder)) != self._store.state.plugin_configs:
            self._store.update(plugin_configs=texts)

    async def _reconcile(self) -> None:
        self._read_configs()
        state = self._store.state
        choice = choose_config(state, self._profile)
        if choice.problem != state.capability_warnings.get(PROBLEM_REASON):
            self._warnings.set(PROBLEM_REASON, choice.problem)
        if not self._is_served(state):
            return
        if not choice.config:
            self._usable = None
        elif not choice.is_fallback and isinstance(state.plugin_configs, Mapping):
            self._usable = SavedConfig(choice.config, state.plugin_configs[choice.config.name])
        if choice.config != state.last_plugin_config:
            self._store.update(last_plugin_config=choice.config)
        if state.is_leader and self._usable != self._saved:
            await asyncio.to_thread(self._save, self._usable)

    def _save(self, usable: SavedConfig | None) -> None:
        if usable:
            document = {"name": usable.config.name, "text": usable.text.decode(_BYTES_AS_TEXT)}
            versioned_json.write(self._path, VERSION, self._origin | document)
        else:
            remove_file(str(self._path))
        self._saved = usable


def load(path: Path, profile: VendorProfile, node: str, machine_ids: Collection[str]) -> SavedConfig | None:
    def decode(document: dict[str, Any]) -> SavedConfig | None:
        if not was_written_here(document, node, machine_ids):  # The file came with a disk image.
            return None
        text = typed(document.get("text"), str).encode(_BYTES_AS_TEXT)
        try:
            return SavedConfig(
                profile.parse_plugin_config(typed(document.get("name"), str), text).config, text
            )
        except GpuyardError as error:
            raise ValueError(str(error)) from None

    return versioned_json.load(path, VERSION, decode)


def read_folder(folder: Path) -> dict[str, bytes] | str:
    """Return the text of each file by its name, or why the folder cannot be read."""
    texts: dict[str, bytes] = {}
    room = _MAX_FOLDER_BYTES
    try:
        # In a ConfigMap's volume, the names that start with two dots are the kubelet's own.
        names = [path.name for path in folder.iterdir() if not path.name.startswith("..")]
        if len(names) > _MAX_FILES:
            return f"there are more than {_MAX_FILES} device plugin configs"
        for name in names:
            if (folder / name).is_file():
                with (folder / name).open("rb") as file:
                    texts[name] = file.read(min(os.fstat(file.fileno()).st_size, room) + 1)
                room -= len(texts[name])
                if room < 0:
                    return (
                        f"the device plugin configs are larger than {_MAX_FOLDER_BYTES // 2**20} MiB in all"
                    )
    except OSError as error:
        return f"cannot read the device plugin configs in {folder}: {error.strerror}"
    return texts
