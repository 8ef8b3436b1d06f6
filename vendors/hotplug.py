"""Kernel events that say a GPU came, went or was bound to another driver."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import pyudev

log = logging.getLogger(__name__)


@contextmanager
def notify(*listeners: Callable[[], None]) -> Iterator[None]:
    """Call `listeners` on the running loop at each event. A container may get none, so rescan as well."""
    try:
        # The kernel's events, not udevd's: those never reach a pod's network namespace.
        monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        monitor.filter_by("pci")
        monitor.filter_by("drm")
        monitor.start()
    except (ImportError, OSError) as error:
        log.warning("hot-plug will be noticed by periodic rescans only: %s", error)
        yield
        return

    def drain() -> None:
        # An error means that the socket overflowed, so something did happen.
        with suppress(OSError):
            if not list(iter(lambda: monitor.poll(timeout=0), None)):
                return
        for listener in listeners:
            listener()

    loop = asyncio.get_running_loop()
    loop.add_reader(monitor.fileno(), drain)
    try:
        yield
    finally:
        loop.remove_reader(monitor.fileno())
