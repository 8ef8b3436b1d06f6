"""Writes each serial as a JSON log line on standard output, whatever the log level."""

import json
import sys
import threading
from collections.abc import Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.inventory.serial_records import SerialBatch

_GPUID_LOG_FIELDS = {"level": "INFO", "msg": "gpu serial number reading", "service": "gpuid", "worker_id": 0}


class StdoutSink:
    max_batches = 100

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def send(self, batches: Sequence[SerialBatch]) -> None:
        try:
            with self._lock:
                for record in (record for batch in batches for record in batch.records()):
                    # Each line is flushed, so that no log line from standard error lands in the middle of it.
                    sys.stdout.write(
                        json.dumps({"time": record["time"], **_GPUID_LOG_FIELDS, **record}) + "\n"
                    )
                    sys.stdout.flush()
        except OSError as error:
            raise GpuyardError(f"cannot write to standard output: {error.strerror}") from None

    def close(self) -> None:
        """Standard output stays open."""
