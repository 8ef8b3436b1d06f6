"""Measures the coverage of every Python process that the tests start, for `make coverage`.

That target sets COVERAGE_FOLDER, and puts `coverage_startup/` on PYTHONPATH so that each process calls
`start`. Many daemons end by SIGKILL, so a thread saves the data twice a second, and a killed process loses
only the lines that it reached for the first time after the last save. Containers are not measured.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coverage import Coverage

_PROJECT = Path(__file__).parents[2]
_NOT_PRODUCT = (".venv", "build", "e2e", "hack", "tests")
_SAVE_SECONDS = 0.5

_measurement: "Coverage | None" = None
_save_lock = threading.Lock()


def start() -> None:
    global _measurement
    from coverage import Coverage

    _measurement = Coverage(
        data_file=Path(os.environ["COVERAGE_FOLDER"], "coverage"),
        data_suffix=True,
        config_file=False,
        include=f"{_PROJECT}/*",
        omit=[f"{_PROJECT}/{folder}/*" for folder in _NOT_PRODUCT],
    )
    # A warning would reach stderr, which tests compare and parse.
    _measurement.set_option("run:disable_warnings", ["no-data-collected", "already-imported"])
    _measurement.start()
    # A fork in the middle of a save would inherit a lock that nobody releases.
    os.register_at_fork(
        before=_save_lock.acquire, after_in_parent=_save_lock.release, after_in_child=_save_lock.release
    )
    atexit.register(_save)
    _start_saving_thread()


@contextmanager
def saving() -> Iterator[None]:
    """Keep saving in a fork, which has none of its parent's threads and runs no atexit handler.

    Enter it only after joining a mount namespace, which a process with several threads cannot do.
    """
    if _measurement:
        _start_saving_thread()
    try:
        yield
    finally:
        _save()


def _start_saving_thread() -> None:
    def save_forever() -> None:
        while True:
            time.sleep(_SAVE_SECONDS)
            _save()

    threading.Thread(target=save_forever, daemon=True).start()


def _save() -> None:
    if _measurement:
        with _save_lock:
            _measurement.save()
