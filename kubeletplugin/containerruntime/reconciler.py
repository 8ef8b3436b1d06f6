"""Brings one runtime's file to what is wanted, or back to what it was.

What is needed to undo an edit is stored before it is made. Stopping undoes nothing, or every update of this
program would restart the runtime twice.
"""

import asyncio
import base64
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.digest import digest
from gpuyard.kubeletplugin.containerruntime import config_edit
from gpuyard.kubeletplugin.containerruntime.base import (
    ConfigNotLoaded,
    ContainerRuntime,
    DesiredConfig,
    settle,
)
from gpuyard.kubeletplugin.containerruntime.config_edit import Edit
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.atomic import publish_file
from gpuyard.vendors.hardware.host import resolve

log = logging.getLogger(__name__)

VERSION = 1
STATE_FOLDER = "/var/lib/gpuyard"

State = dict[str, Any]


class RuntimeReconciler:
    def __init__(self, runtime: ContainerRuntime, seconds: float, *, may_restart: bool = True) -> None:
        """Unless it `may_restart`, it writes nothing for a runtime that would need that, and raises."""
        self._runtime = runtime
        self._may_change = may_restart or not runtime.restarts
        self._seconds = seconds
        self._state_path = runtime.host.path(f"{STATE_FOLDER}/runtime-{runtime.name}.json")

    async def reconcile(self, wanted: DesiredConfig | None) -> str:
        """None undoes. Returns how things stand. What has failed is not tried again on the same file."""
        runtime, state = self._runtime, self._load()
        if not wanted:  # The policy may no longer say where the daemon is.
            runtime.given_socket = runtime.given_socket or state.get("socket")
        if state.get("config", runtime.config) != runtime.config:  # Another file was edited before.
            asked, runtime.config = (runtime.config, runtime.given_socket), state["config"]
            runtime.given_socket = state.get("socket") or runtime.given_socket
            try:
                await self.reconcile(None)
            finally:
                runtime.config, runtime.given_socket = asked
            state = {}
        if not (wanted or state):
            return "left alone"
        if wanted and not runtime.pid() and not state.get("reloading"):
            return "does not run here"
        now = self._read()
        if wanted and not state.get("edits") and (standing := await self._needs_no_edit(now, wanted)):
            return standing
        base = self._without_ours(now, state)
        made = self._edits(base, wanted) if wanted else []
        target = config_edit.rewrite(base or b"", runtime.config, made) if made else base
        attempt = digest(_text(now), _text(target))
        texts = {"original": _text(base), "written": _text(target)}
        place = {"config": runtime.config, "socket": runtime.given_socket}
        after = {**place, **texts, "edits": list(map(asdict, made))}
        meaning = _set_values if wanted else dict
        differs = meaning(self._parse(target)) != meaning(self._parse(now))
        if differs or state.get("reloading") or (wanted and await self._is_stale(wanted)):
            if state.get("failed") == attempt:
                raise GpuyardError(state["why"])
            if not self._may_change:
                raise GpuyardError(f"the change of {runtime.config} waits for its turn to restart it")
            await self._change(now, target, wanted, state, after, attempt)
        elif wanted or not self._may_change:
            return "configured" if wanted else "restored"
        elif target != now:  # Only its layout or comments differ, which is worth no restart.
            self._write(target)
        self._save(after if made else {})
        return "configured" if wanted else "restored"

    async def _needs_no_edit(self, now: bytes | None, wanted: DesiredConfig) -> str | None:
        return await self._runtime.needs_no_edit(self._parse(now), wanted)

    async def _is_stale(self, wanted: DesiredConfig) -> bool:
        """Returns whether the file is right, but the daemon was started before it was."""
        try:
            await self._runtime.confirm(wanted)
        except GpuyardError as error:
            return isinstance(error, ConfigNotLoaded)
        return False

    async def _change(
        self,
        now: bytes | None,
        target: bytes | None,
        wanted: DesiredConfig | None,
        before: State,
        after: State,
        attempt: str,
    ) -> None:
        runtime = self._runtime
        if running := bool(runtime.pid()):
            await self._check(target, wanted)
        self._save(after | {"edits": [*after["edits"], *before.get("edits", ())], "reloading": True})
        self._write(target)
        if not (running or wanted):
            return
        try:
            await asyncio.to_thread(runtime.reload)
            await settle(runtime, wanted, self._seconds)
        except (GpuyardError, OSError) as error:
            # After a crash, the file may already have been the one that fails.
            if before.get("reloading"):
                now, before = _bytes(after["original"]), {}
                attempt = digest(_text(now), _text(target))
            why = f"the change was undone, since {error}"
            self._write(now)
            self._save(before | {"config": runtime.config, "failed": attempt, "why": why})
            with suppress(GpuyardError, OSError):
                await asyncio.to_thread(runtime.reload)
            raise GpuyardError(why) from None
        log.info("reloaded", extra={"runtime": runtime.name, "file": runtime.config})

    async def _check(self, target: bytes | None, wanted: DesiredConfig | None) -> None:
        host = self._runtime.host
        programs = [*wanted.handlers.values(), *filter(None, [wanted.hook])] if wanted else []
        if absent := [name for name in programs if not resolve(host.root, name)]:
            raise GpuyardError(f"{absent[0]} is not installed")
        if target is None:
            return
        with self._runtime.trial_file(self._runtime.config, target) as candidate:
            await asyncio.to_thread(self._runtime.check, candidate, wanted)

    def _edits(self, base: bytes | None, wanted: DesiredConfig) -> list[Edit]:
        document = self._parse(base)
        try:
            return config_edit.edits(document, self._runtime.settings(document, wanted))
        except (TypeError, AttributeError):
            raise GpuyardError(f"{self._runtime.config} has a value where a table belongs") from None

    def _without_ours(self, now: bytes | None, state: State) -> bytes | None:
        """Byte for byte, unless somebody has edited the file since."""
        if now is None or ("written" in state and _text(now) == state["written"]):
            return now and _bytes(state["original"])
        edited, name = self._parse(now), self._runtime.config
        if not (undoing := config_edit.reverse(edited, [Edit(**edit) for edit in state.get("edits", ())])):
            return now
        undone = self._parse(data := config_edit.rewrite(now, name, undoing))
        return config_edit.rewrite(
            data, name, config_edit.edits(undone, self._runtime.still_needed(edited, undone))
        )

    def _parse(self, data: bytes | None) -> config_edit.Document:
        return config_edit.parse(data or b"", self._runtime.config)

    def _path(self) -> Path:
        return resolve(self._runtime.host.root, self._runtime.config) or self._runtime.host.path(
            self._runtime.config
        )

    def _read(self) -> bytes | None:
        with suppress(FileNotFoundError), self._path().open("rb") as file:
            return file.read(config_edit.MAX_BYTES + 1)
        return None

    def _write(self, data: bytes | None) -> None:
        path = self._path()
        if data is None:
            return path.unlink(missing_ok=True)
        if not path.exists():
            return publish_file(path, data)
        before = path.stat()
        publish_file(path, data, before.st_mode)
        return os.chown(path, before.st_uid, before.st_gid)

    def _load(self) -> State:
        try:
            return versioned_json.read(self._state_path, VERSION) or {}
        except versioned_json.UnreadableFileError as error:
            raise GpuyardError(
                f"{self._state_path.name} cannot be used, so nothing is changed: {error}"
            ) from None

    def _save(self, state: State) -> None:
        if state:
            versioned_json.write(self._state_path, VERSION, state)
        else:
            for path in self._state_path.parent.glob(f"{self._state_path.name}*"):
                path.unlink()


def _set_values(document: config_edit.Document) -> dict[config_edit.Key, Any]:
    """In a handler, an empty value means the same as none, so the lack of one is worth no restart."""
    return {key: value for key, value in config_edit.leaves(document) if value}


def _text(data: bytes | None) -> str | None:
    return None if data is None else base64.b64encode(data).decode()


def _bytes(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)
