"""The entry point of the NVML process. It answers each line of JSON with another.

NVML can block for ever in C, and a loaded library keeps the kernel driver from unloading. So the agent does
not load NVML itself, and runs this process through `worker`.
"""

import ctypes
import json
import os
import re
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pynvml

from gpuyard.domain.gpu import MIB
from gpuyard.domain.telemetry import Measure
from gpuyard.vendors.hardware.host import read_text
from gpuyard.vendors.nvidia.hardware.nvml.child import mig, progress
from gpuyard.vendors.nvidia.hardware.nvml.child.gpm import ActivityMeter
from gpuyard.vendors.nvidia.hardware.nvml.child.queries import (
    FATAL,
    fabric_setback,
    identify,
    optional,
    vital,
)
from gpuyard.vendors.nvidia.hardware.nvml.child.sensors import GpuSensors, instance_memory
from gpuyard.vendors.nvidia.hardware.nvml.child.xid_listener import XidListener
from gpuyard.vendors.nvidia.profile.readings import DriverReading, GpuReading, known

_PR_SET_PDEATHSIG = 1
# Links train and the fabric forms after the driver starts, so even identity is read again now and then.
_IDENTITY_SECONDS = 60


class Measurements(NamedTuple):
    of_gpu: Mapping[Measure, float] = {}
    of_instances: Mapping[int, Mapping[Measure, float]] = {}


class Session:
    """The open NVML library. Two threads share it: one serves scans, and the other serves prepares."""

    def __init__(self, library: str, proc: Path, listener: XidListener | None) -> None:
        self._listener = listener
        self._library = library
        self._proc = proc
        self._identities: dict[str, tuple[float, object, GpuReading]] = {}
        self._instances: defaultdict[str, mig.InstanceCache] = defaultdict(mig.InstanceCache)
        self._sensors: defaultdict[str, GpuSensors] = defaultdict(GpuSensors)
        self._driver_version: str | None = None
        self._meters: defaultdict[str, ActivityMeter] = defaultdict(
            lambda: ActivityMeter(self._driver_version)
        )

    def open(self) -> dict[str, object]:
        # pynvml would ask the loader by name, and the driver's folder is not on the loader's path.
        pynvml.nvmlLib = progress.Library(self._library)
        pynvml.nvmlInit()
        cuda = optional(pynvml.nvmlSystemGetCudaDriverVersion)
        reading = DriverReading(
            version=known(optional(pynvml.nvmlSystemGetDriverVersion)),
            cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        )
        self._driver_version = reading.version
        return asdict(reading)

    def read(self, address: str, *, measuring: bool, walking: bool) -> tuple[GpuReading, Measurements]:
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        watched = self._listener.watch(address, handle) if self._listener else None
        reading = self._identify(address, handle)
        walk = mig.Walk()
        if reading.mig_enabled:
            walk = self._instances[address].get(handle, reading.profiles, walking=walking)
            reading = replace(reading, instances=walk.instances)
        if not measuring:
            return reading, Measurements()
        # A process with no listener is an observer's. It ends after one check, and GPM needs two.
        activity, by_instance = self._meters[address].measure(handle, reading) if self._listener else ({}, {})
        values = self._sensors[address].measure(handle, reading, activity)
        if watched is not None:
            values[Measure.XIDS_WATCHED] = int(watched)
        of_instances = {
            number: instance_memory(device) | by_instance.get(number, {})
            for number, device in walk.handles.items()
        }
        return reading, Measurements(values, of_instances)

    def change(self, address: str, change: Mapping[str, Any]) -> None:
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        try:
            mig.apply(handle, [profile.id for profile in self._identify(address, handle).profiles], change)
        finally:
            self._instances.pop(address, None)
            # An instance that is created again in the same place may have the same ID and UUID.
            self._meters[address].restart({start for _, start, _ in change["destroy"]})

    def _identify(self, address: str, handle: object) -> GpuReading:
        memory = vital(pynvml.nvmlDeviceGetMemoryInfo, handle)
        mode = vital(pynvml.nvmlDeviceGetMigMode, handle)
        uuid = known(vital(pynvml.nvmlDeviceGetUUID, handle))
        mib = (memory.total // MIB or None) if memory else None
        fingerprint = uuid, mib, mode, fabric_setback(handle)
        expires, earlier, reading = self._identities.get(address, (0.0, None, None))
        if not reading or time.monotonic() > expires or earlier != fingerprint:
            reading = identify(handle, uuid, mib, mode)
            if reading.minor is None:
                reading = replace(reading, minor=self._minor_from_proc(address))
            self._identities[address] = time.monotonic() + _IDENTITY_SECONDS, fingerprint, reading
        return reading

    def forget(self, address: str) -> None:
        """Drop what is cached about a GPU that failed.

        It may have been reset by the time that it answers again.
        """
        self._identities.pop(address, None)
        self._instances.pop(address, None)
        self._meters[address].restart()

    def _minor_from_proc(self, address: str) -> int | None:
        information = read_text(self._proc / "driver/nvidia/gpus" / address / "information") or ""
        match = re.search(r"^Device Minor:\s*([0-9]{1,3})$", information, re.MULTILINE)
        return int(match[1]) if match else None


def _serve(session: Session, questions: TextIO, answers: TextIO) -> None:
    sent: dict[str, GpuReading] = {}

    def read(address: str, **options: bool) -> dict[str, object]:
        try:
            reading, (values, instances) = session.read(address, **options)
        except pynvml.NVMLError:
            session.forget(address)
            raise
        is_new = sent.get(address) != reading
        sent[address] = reading
        return {"gpu": asdict(reading) if is_new else None, "values": values, "instances": instances}

    methods: dict[str, Callable[..., object]] = {"open": session.open, "read": read, "change": session.change}
    for line in questions:
        method, arguments = json.loads(line)
        answer: dict[str, object]
        progress.report_to(answers)
        try:
            answer = {"reading": methods[method](**arguments)}
        except pynvml.NVMLError as error:
            answer = {"error": str(error), "lost": error.value in FATAL, "code": error.value}
        except (OSError, mig.MigError) as error:
            answer = {"error": str(error), "lost": False}
        print(json.dumps(answer), file=answers, flush=True)


def main() -> None:
    # If it were stuck in C, this process would not see its input close when the agent is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The library may print; keep that out of the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    library, proc, urgent, *xids = sys.argv[1:]
    session = Session(library, Path(proc), XidListener(int(xids[0])) if xids else None)

    def serve_prepares() -> None:
        try:
            _serve(session, os.fdopen(int(urgent)), os.fdopen(os.dup(int(urgent)), "w"))
        finally:
            os._exit(1)  # The agent would otherwise take a thread that has died for a GPU that hangs.

    threading.Thread(target=serve_prepares, daemon=True).start()
    _serve(session, sys.stdin, answers)


if __name__ == "__main__":
    main()
