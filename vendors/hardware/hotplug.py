"""Listens for the kernel events that say a GPU came, went, was bound to another driver or is wedged."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product

import pyudev

log = logging.getLogger(__name__)


@contextmanager
def watch_uevents(*listeners: Callable[[Mapping[str, str]], None]) -> Iterator[None]:
    """Call `listeners` on the running loop for each event. A container may get none, so rescan too."""
    try:
        # Listen to the kernel and not to udevd, whose events never reach a pod's network namespace.
        monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        monitor.filter_by("pci")
        monitor.filter_by("drm")
        monitor.start()
    except (ImportError, OSError) as error:
        log.warning("hot-plug will be noticed by periodic rescans only: %s", error)
        yield
        return

    def drain() -> None:
        events: list[Mapping[str, str]] = []
        try:
            while (device := monitor.poll(timeout=0)) is not None:
                events.append(dict(device.properties))
        except (OSError, UnicodeError):  # The socket overflowed, so something did happen.
            events.append({})
        for listener, event in product(listeners, events):
            listener(event)

    loop = asyncio.get_running_loop()
    loop.add_reader(monitor.fileno(), drain)
    try:
        yield
    finally:
        loop.remove_reader(monitor.fileno())
