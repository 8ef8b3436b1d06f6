"""Changes the checkpoint and the CDI files in an order that makes a crash at any point safe.

A claim is saved before its CDI spec is written, and dropped after that spec is removed. So no container can
get a GPU that the checkpoint does not list. The device metadata files that a spec mounts are written before
it, and removed after it. Nothing is kept in memory between calls, because a second agent may get the next
call. The methods block, so the event loop uses them through `PreparedClaims`.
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
from gpuyard.kubeletplugin.checkpoint import file as checkpoint_file
from gpuyard.kubeletplugin.checkpoint.file import Checkpoint
from gpuyard.kubeletplugin.checkpoint.recent_allocations import RecentAllocations
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.atomic import locked

log = logging.getLogger(__name__)

# This is well inside the kubelet's timeout of 45 s, so that the pod shows our error and not a bare timeout.
_LOCK_SECONDS = 15
_NO_FILES: Mapping[ClaimKey, MetadataFiles] = {}


class ClaimStore:
    def __init__(
        self,
        state_dir: Path,
        cdi_dir: Path,
        kubelet_claims: Callable[[], Sequence[PreparedClaim]],
        warn: Callable[[str, str], None],
    ) -> None:
        """`kubelet_claims` helps to rebuild a lost checkpoint. `warn` records an Event."""
        self._path = state_dir / "checkpoint.json"
        self._lock = state_dir / "checkpoint.lock"
        self._specs = specs.SpecFolder(cdi_dir)
        self._metadata = MetadataFolder(state_dir)
        self._recent_allocations = RecentAllocations(state_dir)
        self._kubelet_claims = kubelet_claims
        self._warn = warn

    def claims(self) -> Mapping[ClaimKey, PreparedClaim]:
        with self._open() as current:
            return current.claims

    def prepare(
        self,
        claims: Sequence[tuple[PreparedClaim, bytes | None]],
        metadata: Mapping[ClaimKey, MetadataFiles] = _NO_FILES,
    ) -> dict[ClaimKey, str]:
        """Save each claim, and write its CDI spec if it has one yet. Return why any claim was refused."""
        with self._open() as current:
            prepared = dict(current.claims)
            refused = {}
            for claim, _ in claims:
                earlier = prepared.get(claim.key)
                if reason := find_conflict(claim, prepared.values()) or self._recent_conflict(claim):
                    refused[claim.key] = reason
                elif claim != earlier:
                    prepared[claim.key] = claim
                    if earlier:
                        self._warn_of_replaced_gpus(earlier, claim)
                        self._specs.remove(claim.key)  # It may give a GPU that the claim no longer has.
            self._save(current, prepared)
            for claim, spec in claims:
                if spec and claim.key not in refused:
                    self._metadata.write(metadata.get(claim.key, {}))
                    self._specs.write(claim.key, spec)
            return refused

    def unprepare(self, keys: Collection[ClaimKey]) -> list[PreparedClaim]:
        """Return those of the claims that were prepared."""
        with self._open() as current:
            for key in keys:
                self._specs.remove(key)
            remaining = {key: claim for key, claim in current.claims.items() if key not in keys}
            self._metadata.keep_only(remaining)
            self._save(current, remaining)
            return [claim for key, claim in current.claims.items() if key in keys]

    def mark_allocated(self, driver: str, devices: Collection[str]) -> None:
        """Keep claims from these devices for a few seconds, or raise if a claim already has one.

        The device plugin and the layout reconciler call this. The lock keeps a prepare from racing them.
        """
        with self._open() as current:
            wanted = PreparedClaim(driver, "", None, None, tuple(PreparedDevice(name) for name in devices))
            if reason := find_conflict(wanted, current.claims.values()):
                raise GpuyardError(reason)
            for device in devices:
                self._recent_allocations.mark(driver, base_name(device))

    def unmark_allocated(self, driver: str, devices: Collection[str]) -> None:
        for device in devices:
            self._recent_allocations.unmark(driver, base_name(device))

    def restore(
        self,
        claims: Sequence[tuple[PreparedClaim, bytes | None]],
        device_node_owners: Mapping[str, str],
        metadata: Mapping[ClaimKey, MetadataFiles] = _NO_FILES,
    ) -> None:
        """Make the CDI folder match the checkpoint, since the runtime reads a spec again at each restart.

        A claim's spec is None if it cannot be rendered now. `device_node_owners` has the name of the device
        that each path under /dev belongs to.
        """
        with self._open() as current:
            for key in self._specs.keys() - current.claims.keys():
                self._specs.remove(key)
            self._metadata.keep_only(current.claims)
            for claim, spec in claims:
                if current.claims.get(claim.key) != claim:
                    continue
                self._metadata.write_missing(metadata.get(claim.key, {}))
                if spec is None:
                    self._remove_spec_if_renumbered(claim, device_node_owners)
                elif spec != self._specs.read(claim.key):
                    self._specs.write(claim.key, spec)
                    log.info("rewrote the CDI spec of %s", claim)

    def _recent_conflict(self, claim: PreparedClaim) -> str | None:
        for device in sorted(claim.occupied):
            if self._recent_allocations.is_fresh(claim.driver, base_name(device)):
                return (
                    f"{device} was just allocated by the device plugin, or is being repartitioned; "
                    "the kubelet will retry"
                )
        return None

    def _remove_spec_if_renumbered(self, claim: PreparedClaim, device_node_owners: Mapping[str, str]) -> None:
        """After a driver reload, the old spec's device nodes may lead to another pod's GPU."""
        known_nodes = self._specs.device_nodes(claim.key) & device_node_owners.keys()
        others = {device_node_owners[node] for node in known_nodes}
        for device in claim.devices:
            others -= {base_name(device.name), gpu_name_of(device.name)}
        if others:
            self._specs.remove(claim.key)
            log.warning("removed the CDI spec of %s: its device nodes now belong to %s", claim, min(others))

    def _warn_of_replaced_gpus(self, earlier: PreparedClaim, claim: PreparedClaim) -> None:
        earlier_uuids = {device.name: device.uuid for device in earlier.devices}
        for device in claim.devices:
            old_uuid = earlier_uuids.get(device.name)
            if device.uuid and old_uuid and old_uuid != device.uuid:
                message = f"{claim} had {old_uuid} as {device.name}, and now gets {device.uuid}"
                self._warn("ClaimGotReplacement", message)

    def _save(self, current: Checkpoint, claims: Mapping[ClaimKey, PreparedClaim]) -> None:
        if claims != current.claims:
            checkpoint_file.save(self._path, replace(current, claims=claims))

    @contextmanager
    def _open(self) -> Iterator[Checkpoint]:
        with locked(self._lock, _LOCK_SECONDS):
            try:
                current = checkpoint_file.load(self._path) or self._rebuild(None)
            except versioned_json.UnreadableFileError as error:
                current = self._rebuild(f"{error}; it is kept as {versioned_json.set_aside(self._path).name}")
            yield current

    def _rebuild(self, damage: str | None) -> Checkpoint:
        """Starting empty would give away GPUs in use, since the kubelet prepares no running pod again."""
        recovered = map(self._specs.recover_claim, self._specs.keys())
        claims = {claim.key: claim for claim in recovered if claim}
        for listed in self._kubelet_claims():
            # The kubelet knows the claim's name, but only those devices that containers asked for.
            claim = claims.get(listed.key, listed)
            claims[listed.key] = replace(claim, namespace=listed.namespace, name=listed.name)
        rebuilt = Checkpoint(claims)
        checkpoint_file.save(self._path, rebuilt)
        if damage or claims:
            self._warn(
                "CheckpointRebuilt",
                f"the checkpoint could not be used: {damage or 'it is missing'}. "
                f"Prepared claims recovered from the CDI files and the kubelet: {len(claims)}",
            )
        return rebuilt
