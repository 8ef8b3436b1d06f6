"""Keeps one claim's MPS control daemons running as the agent has ordered. It is a pod of its own."""

import fcntl
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.driver.installation import find_driver
from gpuyard.vendors.nvidia.hardware.mps import orders
from gpuyard.vendors.nvidia.hardware.mps.control import ControlProgram, UnsupportedByDaemon

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_CHECK_SECONDS = 5
_MAX_LOG_BYTES = 2**20


def supervise(host: Host, folder: Path, dev: Path | None = None) -> None:
    """Runs until it is ended. If the folder is taken away it raises, as its /dev/shm has gone with that.

    With `dev`, it also raises if that folder lacks a device node of an order. A container has only the
    devices that it started with, and the claim may have been prepared anew, with another partition, since.
    """
    daemons: dict[Path, _Daemon] = {}
    with ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        fcntl.flock(attended := stack.enter_context((folder / orders.ATTENDED).open("a")), fcntl.LOCK_EX)
        driver = _gather(host, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(_stop, daemons.values())
        while os.fstat(attended.fileno()).st_nlink:
            for group in [group for group, daemon in daemons.items() if daemon.is_outdated()]:
                daemons.pop(group).stop()
            for group in {path.parent for path in folder.glob(f"[0-9]*/{orders.ORDER}")} - daemons.keys():
                with suppress(FileNotFoundError):
                    daemons[group] = _Daemon(group, driver, host.driver_timeout, dev)
            for daemon in daemons.values():
                daemon.tend()
            time.sleep(_POLL_SECONDS)
    raise GpuyardError(f"{folder} has been removed")


def _stop(daemons: Iterable["_Daemon"]) -> None:
    for daemon in daemons:
        daemon.stop()


def _gather(host: Host, folder: Path) -> Path:
    """Links to the driver's programs and libraries alone: a driver container has its own glibc too."""
    for name, path in find_driver(host).by_file_name().items():
        (folder / name).symlink_to(path)
    folder.chmod(0o755)  # A server runs as its client's user.
    return folder


class _Daemon:
    def __init__(self, folder: Path, driver: Path, timeout: float, dev: Path | None = None) -> None:
        self._folder = folder
        self._file = (folder / orders.ORDER).open()
        self._order = json.load(self._file)
        for node in self._order.get(orders.NODES, ()):
            if dev and not (dev / node["path"].removeprefix("/dev/")).exists():
                self._file.close()
                raise GpuyardError(f"this container has no {node['path']}, and ends so as to start with it")
        self._control = ControlProgram(driver, folder, self._order.get("devices", ()), timeout)
        self._serving = False
        self._due = 0.0

    def is_outdated(self) -> bool:
        return not os.fstat(self._file.fileno()).st_nlink

    def tend(self) -> None:
        if time.monotonic() < self._due:
            return
        try:
            if self._serving:
                self._control.check()
            else:
                self._start()
        except GpuyardError as error:
            log.warning("%s", error)
            self._quit()
            self._explain(error)
        self._trim_logs()
        self._due = time.monotonic() + _CHECK_SECONDS

    def stop(self) -> None:
        self._quit()
        self._file.close()

    def _start(self) -> None:
        if self._order.get("version") != orders.VERSION:
            raise GpuyardError("the agent is of a later release than this pod; delete the pod")
        self._control.start(multi_user=self._order["multiUser"])
        self._control.apply(self._order["commands"])
        for name in (orders.ERROR, orders.REFUSAL):
            (self._folder / name).unlink(missing_ok=True)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._serving = True
        log.info("serving", extra={"devices": self._order["devices"]})

    def _trim_logs(self) -> None:
        """Empties a log that has grown large. The daemon logs each of our checks, in the node's memory."""
        for name in ("control.log", "server.log"):
            with suppress(OSError):
                if (self._folder / name).stat().st_size > _MAX_LOG_BYTES:
                    os.truncate(self._folder / name, 0)

    def _explain(self, error: GpuyardError) -> None:
        """Tells the agent why no daemon serves, unless the agent has replaced the order meanwhile."""
        if not self.is_outdated():
            (
                self._folder / (orders.REFUSAL if isinstance(error, UnsupportedByDaemon) else orders.ERROR)
            ).write_text(str(error))

    def _quit(self) -> None:
        with suppress(GpuyardError):
            self._control.quit()
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._serving = False
