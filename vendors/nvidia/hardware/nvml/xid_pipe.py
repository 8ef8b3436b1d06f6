"""The agent's end of the pipe on which NVML processes report Xids."""

import asyncio
import json
import os
from contextlib import suppress

from gpuyard.vendors.backend import EventReporter
from gpuyard.vendors.nvidia.profile.xids import incident


class XidPipe:
    """The pipe outlives each process, so what a process wrote before it hung is still read."""

    def __init__(self, report: EventReporter) -> None:
        self._report = report
        self._inlet, self.outlet = os.pipe()
        self._unfinished = b""
        os.set_blocking(self._inlet, False)
        asyncio.get_running_loop().add_reader(self._inlet, self._read)

    def close(self) -> None:
        self._read()
        asyncio.get_running_loop().remove_reader(self._inlet)
        os.close(self._inlet)
        os.close(self.outlet)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            *lines, self._unfinished = (self._unfinished + os.read(self._inlet, 65536)).split(b"\n")
            for line in lines:
                self._report(incident(*json.loads(line)))
