"""Records as log lines on standard output, whatever the log level."""

import json
import sys
import threading
from collections.abc import Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.inventory.serial_records import SerialBatch

_HEAD = {"level": "INFO", "msg": "gpu serial number reading", "service": "gpuid", "worker_id": 0}


class StdoutSink:
    max_batches = 100

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def send(self, batches: Sequence[SerialBatch]) -> None:
        try:
            with self._lock:
                for record in (record for batch in batches for record in batch.records()):
                    # A line at a time, so that no log line lands inside one where the two streams are joined.
                    sys.stdout.write(json.dumps({"time": record["time"], **_HEAD, **record}) + "\n")
                    sys.stdout.flush()
        except OSError as error:
            raise GpuyardError(f"cannot write to standard output: {error.strerror}") from None

    def close(self) -> None:
        """Nothing is open."""
