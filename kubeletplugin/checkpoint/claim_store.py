"""Changes to the checkpoint and the CDI files, made so that a crash at any point is safe.

A hold is saved before its CDI file is written, and dropped after that file is removed. So no
container can get a GPU that the checkpoint does not show as held. The device metadata files that
a spec mounts are written before it, and removed after it. Nothing is kept in memory between calls,
because a second agent may get the next one. The methods block: call them in a thread.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.partitions.names import base_name, gpu_name_of
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim, PreparedDevice, find_conflict
from gpuyard.kubeletplugin.cdi import specs
from gpuyard.kubeletplugin.cdi.device_metadata import MetadataFiles, MetadataFolder
from gpuyard.kubeletplugin.checkpoint import file
from gpuyard.kubeletplugin.checkpoint.file import Checkpoint
from gpuyard.kubeletplugin.checkpoint.recent_allocations import RecentAllocations
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.atomic import locked

log = logging.getLogger(__name__)

# Well inside the kubelet's 45 s, so that it shows our error and not a bare timeout.
_LOCK_SECONDS = 15
_NO_FILES: Mapping[ClaimKey, MetadataFiles] = {}


class ClaimStore:
    def __init__(
        self,
        state_dir: Path,
        cdi_dir: Path,
        kubelet_holds: Callable[[], Sequence[PreparedClaim]],
        warn: Callable[[str, str], None],
    ) -> None:
        self._path = state_dir / "checkpoint.json"
        self._lock = state_dir / "checkpoint.lock"
        self._specs = specs.SpecFolder(cdi_dir)
        self._metadata = MetadataFolder(state_dir)
        self._grants = RecentAllocations(state_dir)
        self._kubelet_holds = kubelet_holds
        self._warn = warn

    def claims(self) -> Mapping[ClaimKey, PreparedClaim]:
        with self._open() as current:
            return current.claims

    def prepare(
        self,
        claims: Sequence[tuple[PreparedClaim, bytes | None]],
        metadata: Mapping[ClaimKey, MetadataFiles] = _NO_FILES,
    ) -> dict[ClaimKey, str]:
        """Record each hold and write its spec, if it has one yet. Returns why any was refused."""
        with self._open() as current:
            holds, refused = dict(current.claims), {}
            for hold, _ in claims:
                if reason := find_conflict(hold, holds.values()) or self._just_granted(hold):
                    refused[hold.key] = reason
                elif hold != (earlier := holds.get(hold.key)):
                    self._note_other_card(earlier, hold)
                    holds[hold.key] = hold
                    if earlier:  # Its spec may grant a GPU that the new hold does not cover.
                        self._specs.remove(hold.key)
            self._save(current, holds)
            for hold, spec in claims:
                if spec and hold.key not in refused:
                    self._metadata.write(metadata.get(hold.key, {}))
                    self._specs.write(hold.key, spec)
            return refused

    def mark_allocated(self, driver: str, devices: Collection[str]) -> None:
        """For the device plugin or a layout. With the lock held, a GPU cannot go to a claim as well."""
        with self._open() as current:
            wanted = PreparedClaim(driver, "", None, None, tuple(PreparedDevice(name) for name in devices))
            if reason := find_conflict(wanted, current.claims.values()):
                raise GpuyardError(reason)
            for device in devices:
                self._grants.mark(driver, base_name(device))

    def unmark_allocated(self, driver: str, devices: Collection[str]) -> None:
        for device in devices:
            self._grants.unmark(driver, base_name(device))

    def unprepare(self, keys: Collection[ClaimKey]) -> list[PreparedClaim]:
        """Returns those that there were."""
        with self._open() as current:
            for key in keys:
                self._specs.remove(key)
            remaining = {key: hold for key, hold in current.claims.items() if key not in keys}
            self._metadata.keep_only(remaining)
            self._save(current, remaining)
            return [hold for key, hold in current.claims.items() if key in keys]

    def restore(
        self,
        specs: Sequence[tuple[PreparedClaim, bytes | None]],
        owners: Mapping[str, str],
        metadata: Mapping[ClaimKey, MetadataFiles] = _NO_FILES,
    ) -> None:
        """Make the CDI folder match the checkpoint: a container's restart reads its spec again.

        A spec is None where none can be made now. `owners` has the name of each device node's GPU.
        """
        with self._open() as current:
            for key in self._specs.keys() - current.claims.keys():
                self._specs.remove(key)
            self._metadata.keep_only(current.claims)
            for hold, spec in specs:
                if current.claims.get(hold.key) != hold:
                    continue
                self._metadata.write_missing(metadata.get(hold.key, {}))
                if spec is None:
                    self._remove_if_renumbered(hold, owners)
                elif spec != self._specs.read(hold.key):
                    self._specs.write(hold.key, spec)
                    log.info("rewrote the CDI spec of %s", hold)

    def _just_granted(self, hold: PreparedClaim) -> str | None:
        taken = [device for device in hold.occupied if self._grants.is_fresh(hold.driver, base_name(device))]
        return (
            f"{min(taken)} has just gone to a pod through the device plugin, or to a layout"
            if taken
            else None
        )

    def _remove_if_renumbered(self, hold: PreparedClaim, owners: Mapping[str, str]) -> None:
        granted = {
            owners[node]
            for nodes in self._specs.device_nodes(hold.key).values()
            for node in nodes & owners.keys()
        }
        if others := granted - {
            name for device in hold.devices for name in (base_name(device.name), gpu_name_of(device.name))
        }:
            self._specs.remove(hold.key)
            log.warning("removed the CDI spec of %s: its device nodes now belong to %s", hold, min(others))

    def _note_other_card(self, earlier: PreparedClaim | None, hold: PreparedClaim) -> None:
        before = {device.name: device.uuid for device in earlier.devices} if earlier else {}
        for device in hold.devices:
            if device.uuid and (old := before.get(device.name)) and old != device.uuid:
                self._warn(
                    "ClaimGotReplacement", f"{hold} had {old} as {device.name}, and now gets {device.uuid}"
                )

    def _save(self, current: Checkpoint, holds: Mapping[ClaimKey, PreparedClaim]) -> None:
        if holds != current.claims:
            file.save(self._path, replace(current, claims=holds))

    @contextmanager
    def _open(self) -> Iterator[Checkpoint]:
        with locked(self._lock, _LOCK_SECONDS):
            try:
                current = file.load(self._path) or self._rebuild(None)
            except versioned_json.UnreadableFileError as error:
                current = self._rebuild(f"{error}; it is kept as {versioned_json.set_aside(self._path).name}")
            yield current

    def _rebuild(self, damage: str | None) -> Checkpoint:
        """Starting empty would give held GPUs away: the kubelet does not prepare running pods again."""
        on_disk = filter(None, map(self._specs.recover_claim, self._specs.keys()))
        holds = {hold.key: hold for hold in on_disk}
        for hold in self._kubelet_holds():
            # The kubelet has the claim's name, but only those devices that containers asked for.
            holds[hold.key] = replace(holds.get(hold.key, hold), namespace=hold.namespace, name=hold.name)
        rebuilt = Checkpoint(holds)
        file.save(self._path, rebuilt)
        if damage or holds:
            self._warn(
                "CheckpointRebuilt",
                f"the checkpoint could not be used: {damage or 'it is missing'}. "
                f"Prepared claims recovered from the CDI files and the kubelet: {len(holds)}",
            )
        return rebuilt
