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
import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pynvml

from gpuyard.api.gpu import MIB, pci_address
from gpuyard.vendors.host import read_text
from gpuyard.vendors.nvidia.names import ADDRESSING_MODES, ARCHITECTURES, BRANDS
from gpuyard.vendors.nvidia.readings import SWITCH, CardReading, DriverReading, known

_PR_SET_PDEATHSIG = 1
_FATAL = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# Links train and the fabric forms after the driver starts, so even identity is read again now and then.
_IDENTITY_SECONDS = 60


class Session:
    def __init__(self, library: str, proc: Path) -> None:
        self._library = library
        self._proc = proc
        self._identities: dict[str, tuple[float, CardReading]] = {}

    def open(self) -> DriverReading:
        # pynvml would ask the loader by name, and the driver's folder is not on the loader's path.
        pynvml.nvmlLib = ctypes.CDLL(self._library)
        pynvml.nvmlInit()
        cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
        return DriverReading(
            version=known(_optional(pynvml.nvmlSystemGetDriverVersion)),
            cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        )

    def read(self, address: str) -> CardReading:
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        memory = _vital(pynvml.nvmlDeviceGetMemoryInfo, handle)
        mig = _vital(pynvml.nvmlDeviceGetMigMode, handle)
        expires, card = self._identities.get(address, (0.0, CardReading()))
        if time.monotonic() >= expires:
            card = self._identify(address, handle)
            self._identities[address] = time.monotonic() + _IDENTITY_SECONDS, card
        return replace(
            card,
            memory_mib=memory.total // MIB or None if memory else None,
            mig_enabled=bool(mig[0]) if mig else None,
        )

    def _identify(self, address: str, handle: object) -> CardReading:
        capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        minor = _optional(pynvml.nvmlDeviceGetMinorNumber, handle)
        return CardReading(
            name=known(_optional(pynvml.nvmlDeviceGetName, handle)),
            uuid=known(_vital(pynvml.nvmlDeviceGetUUID, handle)),
            serial=known(_optional(pynvml.nvmlDeviceGetSerial, handle)),
            chassis_serial=known(_optional(_chassis_serial, handle)),
            minor=self._minor_from_proc(address) if minor is None else minor,
            brand=BRANDS.get(_optional(pynvml.nvmlDeviceGetBrand, handle)),
            architecture=ARCHITECTURES.get(_optional(pynvml.nvmlDeviceGetArchitecture, handle)),
            compute_capability="{}.{}".format(*capability) if capability else None,
            addressing_mode=ADDRESSING_MODES.get(_optional(pynvml.nvmlDeviceGetAddressingMode, handle)),
            fabric_clique=_fabric_clique(handle),
            links=_links(handle),
        )

    def _minor_from_proc(self, address: str) -> int | None:
        information = read_text(self._proc / "driver/nvidia/gpus" / address / "information") or ""
        match = re.search(r"^Device Minor:\s*([0-9]{1,3})$", information, re.MULTILINE)
        return int(match[1]) if match else None


def _optional(query: Callable[..., Any], *arguments: object, errors: tuple[int, ...] = _FATAL) -> Any:
    """None if this card or driver has no answer. Only a dead GPU is an error."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in errors:
            raise
    except UnicodeDecodeError:
        pass
    return None


def _vital(query: Callable[..., Any], handle: object) -> Any:
    """A card need not support this query, but one that fails it is broken."""
    return _optional(query, handle, errors=(*_FATAL, pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_TIMEOUT))


def _chassis_serial(handle: object) -> str:
    info = pynvml.c_nvmlPlatformInfo_v2_t()
    if _optional(pynvml.nvmlDeviceGetPlatformInfo, handle, ctypes.byref(info)) is None:
        info.version = pynvml.nvmlPlatformInfo_v1  # The same layout, as older drivers name it.
        pynvml.nvmlDeviceGetPlatformInfo(handle, ctypes.byref(info))
    return str(info.chassisSerialNumber)


def _fabric_clique(handle: object) -> str | None:
    for query, info in (
        (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v2_t()),
        (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if _optional(query, handle, ctypes.byref(info)) is not None:
            formed = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status == 0
            cluster = uuid.UUID(bytes=bytes(info.clusterUuid))
            return f"{cluster}.{info.cliqueId}" if formed and cluster.int else None
    return None


def _links(handle: object) -> list[str]:
    ends = set()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            ends.add(SWITCH)
        elif kind in (pynvml.NVML_NVLINK_DEVICE_TYPE_GPU, None):
            remote = _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
            if address := pci_address(remote.busId if remote else ""):
                ends.add(address)
    return sorted(ends)


def main() -> None:
    # Stuck in C, this process would not see its input close when the agent is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The library may print; keep that out of the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    session = Session(sys.argv[1], Path(sys.argv[2]))
    for line in sys.stdin:
        address = json.loads(line)
        answer: dict[str, object]
        try:
            answer = {"reading": asdict(session.read(address) if address else session.open())}
        except pynvml.NVMLError as error:
            answer = {"error": str(error), "lost": error.value in _FATAL}
        except OSError as error:
            answer = {"error": str(error), "lost": False}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
