"""What the tests of Intel's sensors share."""

import os
import time
from contextlib import contextmanager
from threading import Event, Thread

XE_IDLE = "tile0/gt{}/gtidle/idle_residency_ms"


def write(folder, files):
    """Each file is replaced whole, because a reader of sysfs never sees half of a value."""
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_name(f".{path.name}.new")
        fresh.write_text(f"{value}\n")
        fresh.replace(path)


def preloaded(host, library, **variables):
    """Return the environment in which `library` answers the ioctls of the host's DRM nodes."""
    for node in host.root.glob("dev/dri/[cr]*"):  # A real node with no driver behind it cannot be opened.
        node.unlink()
        node.touch()
    return os.environ | {"LD_PRELOAD": str(library)} | {name: str(value) for name, value in variables.items()}


@contextmanager
def counting(counter, idle_share):
    """Advance an idle counter as a card does that is idle for that share of the time."""
    stop = Event()
    began = time.monotonic()

    def advance():
        write(counter.parent, {counter.name: 1 + round((time.monotonic() - began) * 1000 * idle_share)})

    def run():
        while not stop.wait(0.02):
            advance()

    advance()
    thread = Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
