"""Keeps one claim's MPS control daemons running as the agent has ordered.

This runs in the claim's MPS pod.
"""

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
    """Run until killed. Raise if `folder` is removed, because the pod's /dev/shm has gone with it.

    If `dev` is given, also raise when it lacks a device node that an order needs. A container has only the
    devices that it started with, and the claim may since have been prepared again with another partition.
    """
    daemons: dict[Path, _Daemon] = {}
    with ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        attended = stack.enter_context((folder / orders.ATTENDED).open("a"))
        fcntl.flock(attended, fcntl.LOCK_EX)
        driver = _link_driver_files(host, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(_stop, daemons.values())
        while os.fstat(attended.fileno()).st_nlink:
            for group in [group for group, daemon in daemons.items() if daemon.is_outdated()]:
                daemons.pop(group).stop()
            for group in {path.parent for path in folder.glob(f"[0-9]*/{orders.ORDER}")} - daemons.keys():
                with suppress(FileNotFoundError):
                    daemons[group] = _Daemon(group, driver, host.driver_timeout, dev)
            for daemon in daemons.values():
                daemon.start_or_check()
            time.sleep(_POLL_SECONDS)
    raise GpuyardError(f"{folder} has been removed")


def _stop(daemons: Iterable["_Daemon"]) -> None:
    for daemon in daemons:
        daemon.stop()


def _link_driver_files(host: Host, folder: Path) -> Path:
    """Fill `folder` with links to the driver's files alone: a driver container has its own glibc too."""
    for name, path in find_driver(host).by_file_name().items():
        (folder / name).symlink_to(path)
    folder.chmod(0o755)  # A server runs as its client's user.
    return folder


class _Daemon:
    """The control daemon of one group of devices, which carries out one order."""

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
        """Return whether the agent has replaced or removed the order."""
        return not os.fstat(self._file.fileno()).st_nlink

    def start_or_check(self) -> None:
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
            self._report_error(error)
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
        """Empty a log that has grown large. The daemon logs each of our checks, in the node's memory."""
        for name in ("control.log", "server.log"):
            with suppress(OSError):
                if (self._folder / name).stat().st_size > _MAX_LOG_BYTES:
                    os.truncate(self._folder / name, 0)

    def _report_error(self, error: GpuyardError) -> None:
        """Tell the agent why no daemon serves, unless the agent has replaced the order meanwhile."""
        if not self.is_outdated():
            (
                self._folder / (orders.REFUSAL if isinstance(error, UnsupportedByDaemon) else orders.ERROR)
            ).write_text(str(error))

    def _quit(self) -> None:
        with suppress(GpuyardError):
            self._control.quit()
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._serving = False
