"""The child process that loads NVML. It answers one JSON line with another.

NVML can block for ever in C, and a loaded library keeps the kernel driver from unloading, so the
agent never imports this module: see `worker`.
"""

import ctypes
import json
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pynvml

from gpuyard.api.gpu import MIB
from gpuyard.api.telemetry import Measure
from gpuyard.vendors.host import read_text
from gpuyard.vendors.nvidia.hardware import mig
from gpuyard.vendors.nvidia.hardware.listener import Listener
from gpuyard.vendors.nvidia.hardware.queries import FATAL, identify, optional, vital
from gpuyard.vendors.nvidia.hardware.sensors import measure
from gpuyard.vendors.nvidia.readings import CardReading, DriverReading, known

_PR_SET_PDEATHSIG = 1
# Links train and the fabric forms after the driver starts, so even identity is read again now and then.
_IDENTITY_SECONDS = 60


class Session:
    def __init__(self, library: str, proc: Path, listener: Listener | None) -> None:
        self._listener = listener
        self._links: dict[str, int] = {}
        self._library = library
        self._proc = proc
        self._last: dict[str, tuple[float, object, CardReading]] = {}

    def open(self) -> dict[str, object]:
        # pynvml would ask the loader by name, and the driver's folder is not on the loader's path.
        pynvml.nvmlLib = ctypes.CDLL(self._library)
        pynvml.nvmlInit()
        cuda = optional(pynvml.nvmlSystemGetCudaDriverVersion)
        reading = DriverReading(
            version=known(optional(pynvml.nvmlSystemGetDriverVersion)),
            cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        )
        return asdict(reading)

    def read(self, address: str, *, measuring: bool) -> dict[str, object]:
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        watched = self._listener.watch(address, handle) if self._listener else None
        card, values = self._identify(address, handle), {}
        try:
            if watched is not None and measuring:
                values = measure(handle, self._links[address]) | {Measure.XIDS_WATCHED: int(watched)}
        except pynvml.NVMLError:
            del self._last[address]  # It is not sent, so it is not known.
            raise
        return {"card": card and asdict(card), "values": values}

    def _identify(self, address: str, handle: object) -> CardReading | None:
        """None if the last reading still holds."""
        memory = vital(pynvml.nvmlDeviceGetMemoryInfo, handle)
        mode = vital(pynvml.nvmlDeviceGetMigMode, handle)
        uuid = known(vital(pynvml.nvmlDeviceGetUUID, handle))
        mib = memory.total // MIB or None if memory else None
        expires, signs, before = self._last.get(address, (0.0, None, None))
        card = before
        if not card or time.monotonic() > expires or signs != (uuid, mib, mode):
            card, expires = identify(handle, uuid, mib, mode), time.monotonic() + _IDENTITY_SECONDS
            card = replace(card, minor=self._minor_from_proc(address)) if card.minor is None else card
        if card.mig_enabled:
            card = replace(card, instances=mig.instances(handle, [profile.id for profile in card.profiles]))
        self._last[address], self._links[address] = (
            (expires, (uuid, mib, mode), card),
            card.links_answering or 0,
        )
        return None if card == before else card

    def change(self, address: str, change: Mapping[str, Any]) -> None:
        handle, (*_, card) = pynvml.nvmlDeviceGetHandleByPciBusId(address), self._last[address]
        mig.apply(handle, [profile.id for profile in card.profiles], change)

    def _minor_from_proc(self, address: str) -> int | None:
        information = read_text(self._proc / "driver/nvidia/gpus" / address / "information") or ""
        match = re.search(r"^Device Minor:\s*([0-9]{1,3})$", information, re.MULTILINE)
        return int(match[1]) if match else None


def main() -> None:
    # Stuck in C, this process would not see its input close when the agent is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The library may print; keep that out of the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    session = Session(sys.argv[1], Path(sys.argv[2]), Listener(int(sys.argv[3])) if sys.argv[3:] else None)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        answer: dict[str, object]
        try:
            answer = {"reading": getattr(session, method)(**arguments)}
        except pynvml.NVMLError as error:
            answer = {"error": str(error), "lost": error.value in FATAL}
        except (OSError, mig.Refusal) as error:
            answer = {"error": str(error), "lost": False}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
