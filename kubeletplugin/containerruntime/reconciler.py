"""Brings one runtime's config file to the desired state, or restores it.

The record that undoes an edit is stored before the edit is made. Stopping the process undoes nothing, or else
every update of gpuyard would restart the runtime twice.
"""

import asyncio
import base64
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypedDict, cast

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.domain.digest import digest
from gpuyard.kubeletplugin.containerruntime import config_edit
from gpuyard.kubeletplugin.containerruntime.base import (
    ConfigNotLoaded,
    ContainerRuntime,
    DesiredConfig,
    RuntimeStatus,
)
from gpuyard.kubeletplugin.containerruntime.config_edit import Document, Edit, Key
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.atomic import publish_file
from gpuyard.vendors.hardware.host import resolve

log = logging.getLogger(__name__)

VERSION = 1
STATE_FOLDER = "/var/lib/gpuyard"
_POLL_SECONDS = 0.5


class UndoRecord(TypedDict, total=False):
    """The stored record of our edit of one file. It is empty if we have not touched the file."""

    config: str
    socket: str | None
    original: str | None
    """The file's content without our edits, in base64. None means that the file did not exist."""
    written: str | None
    """The content that we wrote, in base64."""
    edits: list[Json]
    reloading: bool
    """Set from just before the write until the daemon is back, so that a crash in between is noticed."""
    failed: str
    """The digest of an edit that broke the daemon and was undone. That edit is not tried again."""
    why: str


class RuntimeReconciler:
    def __init__(self, runtime: ContainerRuntime, reload_timeout: float, *, may_restart: bool = True) -> None:
        """Without `may_restart`, a change that needs a restart raises GpuyardError and writes nothing."""
        self._runtime = runtime
        self._may_write = may_restart or not runtime.needs_reload
        self._reload_timeout = reload_timeout
        self._record_path = runtime.host.path(f"{STATE_FOLDER}/runtime-{runtime.name}.json")

    async def reconcile(self, desired: DesiredConfig | None) -> RuntimeStatus:
        """Configure the runtime or, if `desired` is None, undo our edits."""
        runtime = self._runtime
        record = self._load_record()
        if not desired:  # The policy may no longer say where the daemon's socket is.
            runtime.socket_override = runtime.socket_override or record.get("socket")
        if record.get("config", runtime.config) != runtime.config:
            await self._restore_previous_file(record)
            record = {}
        if not (desired or record):
            return RuntimeStatus.UNTOUCHED
        if desired and not runtime.pid() and not record.get("reloading"):
            return RuntimeStatus.NOT_RUNNING
        current = self._read_config()
        if desired and not record.get("edits"):
            status = await runtime.status_without_edit(self._parse(current), desired)
            if status:
                return status
        await self._update_file(current, desired, record)
        return RuntimeStatus.CONFIGURED if desired else RuntimeStatus.RESTORED

    async def _restore_previous_file(self, record: UndoRecord) -> None:
        """The policy names another file now, so undo the edits of the one in the record."""
        runtime = self._runtime
        config = runtime.config
        socket = runtime.socket_override
        runtime.config = record["config"]
        runtime.socket_override = record.get("socket") or socket
        try:
            await self.reconcile(None)
        finally:
            runtime.config = config
            runtime.socket_override = socket

    async def _update_file(
        self, current: bytes | None, desired: DesiredConfig | None, record: UndoRecord
    ) -> None:
        runtime = self._runtime
        original = self._without_our_edits(current, record)
        edits = self._plan_edits(original, desired) if desired else []
        target = config_edit.rewrite(original or b"", runtime.config, edits) if edits else original
        new_record = UndoRecord(
            config=runtime.config,
            socket=runtime.socket_override,
            original=_to_base64(original),
            written=_to_base64(target),
            edits=[asdict(edit) for edit in edits],
        )
        if record.get("reloading") or await self._needs_reload(current, target, desired):
            if record.get("failed") == _edit_digest(current, target):
                raise GpuyardError(record["why"])
            if not self._may_write:
                raise GpuyardError(
                    f"the change of {runtime.config} waits for its turn to restart the runtime"
                )
            await self._write_and_reload(current, target, desired, record, new_record)
        elif desired or not self._may_write:
            return
        elif target != current:  # Only the layout or the comments differ, which is not worth a restart.
            self._write_config(target)
        self._save_record(new_record if edits else {})

    async def _needs_reload(
        self, current: bytes | None, target: bytes | None, desired: DesiredConfig | None
    ) -> bool:
        if not desired:
            return self._parse(target) != self._parse(current)
        if _non_empty_values(self._parse(target)) != _non_empty_values(self._parse(current)):
            return True
        # The file is right, but the daemon may have been started before it was.
        try:
            await self._runtime.confirm_running(desired)
        except GpuyardError as error:
            return isinstance(error, ConfigNotLoaded)
        return False

    async def _write_and_reload(
        self,
        current: bytes | None,
        target: bytes | None,
        desired: DesiredConfig | None,
        old_record: UndoRecord,
        new_record: UndoRecord,
    ) -> None:
        runtime = self._runtime
        is_running = bool(runtime.pid())
        if is_running:
            await self._validate(target, desired)
        # After a crash the file has either the old edits or the new ones, so the record lists both.
        all_edits = [*new_record["edits"], *old_record.get("edits", ())]
        self._save_record(new_record | {"edits": all_edits, "reloading": True})
        self._write_config(target)
        if not (is_running or desired):
            return
        try:
            await asyncio.to_thread(runtime.reload)
            await wait_until_running(runtime, desired, self._reload_timeout)
        except (GpuyardError, OSError) as error:
            # After a crash, the content that we found may already have been the one that breaks the daemon.
            if old_record.get("reloading"):
                current = _from_base64(new_record["original"])
                old_record = {}
            why = f"the change was undone, since {error}"
            self._write_config(current)
            failed = _edit_digest(current, target)
            self._save_record(old_record | {"config": runtime.config, "failed": failed, "why": why})
            with suppress(GpuyardError, OSError):
                await asyncio.to_thread(runtime.reload)
            raise GpuyardError(why) from None
        log.info("reloaded", extra={"runtime": runtime.name, "file": runtime.config})

    async def _validate(self, target: bytes | None, desired: DesiredConfig | None) -> None:
        programs = [*desired.handlers.values(), desired.prestart_hook] if desired else []
        for program in filter(None, programs):
            if not resolve(self._runtime.host.root, program):
                raise GpuyardError(f"{program} is not installed")
        if target is not None:
            with self._runtime.candidate_file(self._runtime.config, target) as candidate:
                await asyncio.to_thread(self._runtime.validate, candidate, desired)

    def _plan_edits(self, original: bytes | None, desired: DesiredConfig) -> list[Edit]:
        document = self._parse(original)
        try:
            return config_edit.plan_edits(document, self._runtime.desired_values(document, desired))
        except (TypeError, AttributeError):
            raise GpuyardError(f"{self._runtime.config} has a value where a table belongs") from None

    def _without_our_edits(self, current: bytes | None, record: UndoRecord) -> bytes | None:
        """Return the original byte for byte or, if someone has edited the file since, undo our values."""
        if current is None:
            return None
        if "written" in record and _to_base64(current) == record["written"]:
            return _from_base64(record["original"])
        name = self._runtime.config
        edited = self._parse(current)
        undo = config_edit.plan_undo(edited, [Edit(**edit) for edit in record.get("edits", ())])
        if not undo:
            return current
        content = config_edit.rewrite(current, name, undo)
        undone = self._parse(content)
        still_needed = config_edit.plan_edits(undone, self._runtime.values_to_keep(edited, undone))
        return config_edit.rewrite(content, name, still_needed)

    def _parse(self, content: bytes | None) -> Document:
        return config_edit.parse(content or b"", self._runtime.config)

    def _read_config(self) -> bytes | None:
        try:
            with self._runtime.local_path(self._runtime.config).open("rb") as file:
                return file.read(config_edit.MAX_BYTES + 1)
        except FileNotFoundError:
            return None

    def _write_config(self, content: bytes | None) -> None:
        """Replace the file, keeping its mode and its owner. None deletes it."""
        path = self._runtime.local_path(self._runtime.config)
        if content is None:
            path.unlink(missing_ok=True)
        elif path.exists():
            before = path.stat()
            publish_file(path, content, before.st_mode)
            os.chown(path, before.st_uid, before.st_gid)
        else:
            publish_file(path, content)

    def _load_record(self) -> UndoRecord:
        try:
            return cast(UndoRecord, versioned_json.read(self._record_path, VERSION) or {})
        except versioned_json.UnreadableFileError as error:
            raise GpuyardError(
                f"{self._record_path.name} cannot be used, so nothing is changed: {error}"
            ) from None

    def _save_record(self, record: UndoRecord) -> None:
        if record:
            versioned_json.write(self._record_path, VERSION, dict(record))
        else:
            for path in self._record_path.parent.glob(f"{self._record_path.name}*"):
                path.unlink()


async def wait_until_running(
    runtime: ContainerRuntime, desired: DesiredConfig | None, seconds: float
) -> None:
    """Wait for the daemon after a reload. containerd exits on SIGHUP, and the init system starts it again."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            await runtime.confirm_running(desired)
            return
        except GpuyardError:
            if loop.time() > deadline:
                raise


def _non_empty_values(document: Document) -> dict[Key, Any]:
    """In a handler, an empty value means the same as none, so that difference is not worth a restart."""
    return {key: value for key, value in config_edit.leaves(document) if value}


def _edit_digest(before: bytes | None, after: bytes | None) -> str:
    return digest(_to_base64(before), _to_base64(after))


def _to_base64(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(content).decode()


def _from_base64(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)
