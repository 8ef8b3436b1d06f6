"""Asks NVML for a GPU's identity and other facts that rarely change."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from uuid import UUID

import pynvml

from gpuyard.domain.gpu import PowerLimits
from gpuyard.domain.partitioning import PartitionProfile
from gpuyard.domain.pci import pci_address
from gpuyard.vendors.nvidia.profile.nvml_enums import (
    ADDRESSING_MODES,
    ARCHITECTURES,
    BRANDS,
    PROFILE_SUFFIXES,
    profile_name,
)
from gpuyard.vendors.nvidia.profile.readings import FabricRegistration, GpuReading, NvLink, known

FATAL = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)

BROKEN = (*FATAL, pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_TIMEOUT)
_MAX_PLACEMENTS = 64
# A guest is shown this in place of a switch's address.
_HIDDEN = "ffffffff:ff:ff.0"
_UNFINISHED = {
    pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED: FabricRegistration.NOT_STARTED,
    pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS: FabricRegistration.IN_PROGRESS,
}


def optional(query: Callable[..., Any], *arguments: object, errors: tuple[int, ...] = FATAL) -> Any:
    """Run a query, and return None if this GPU or driver has no answer. Only `errors` are raised."""
    try:
        answer = query(*arguments)
        return answer.decode() if isinstance(answer, bytes) else answer  # pynvml misses a few strings.
    except pynvml.NVMLError as error:
        if error.value in errors:
            raise
    except UnicodeDecodeError:
        pass
    return None


def vital(query: Callable[..., Any], handle: object) -> Any:
    """Run a query that a GPU need not support, but that only a broken GPU fails."""
    return optional(query, handle, errors=BROKEN)


def identify(handle: object, uuid: str | None, mib: int | None, mig: Sequence[int] | None) -> GpuReading:
    capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    virtualization = optional(pynvml.nvmlDeviceGetVirtualizationMode, handle)
    states = [
        optional(pynvml.nvmlDeviceGetNvLinkState, handle, n) for n in range(pynvml.NVML_NVLINK_MAX_LINKS)
    ]
    return GpuReading(
        index=optional(pynvml.nvmlDeviceGetIndex, handle),
        name=known(optional(pynvml.nvmlDeviceGetName, handle)),
        uuid=uuid,
        serial=known(optional(pynvml.nvmlDeviceGetSerial, handle)),
        chassis_serial=known(optional(_chassis_serial, handle)),
        minor=optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        brand=BRANDS.get(optional(pynvml.nvmlDeviceGetBrand, handle)),
        architecture=ARCHITECTURES.get(optional(pynvml.nvmlDeviceGetArchitecture, handle)),
        compute_capability="{}.{}".format(*capability) if capability else None,
        addressing_mode=ADDRESSING_MODES.get(optional(pynvml.nvmlDeviceGetAddressingMode, handle)),
        memory_mib=mib,
        mig_enabled=bool(mig[0]) if mig else None,
        mig_pending=bool(mig[1]) if mig else None,
        profiles=tuple(_profiles(handle, mib)) if mig and mib else (),
        virtual=virtualization == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
        firmware=_firmware(handle),
        power=_power(handle),
        slowdown_margin=small_field(handle, pynvml.NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT),
        fabric_clique=_fabric_clique(handle),
        fabric_setback=fabric_setback(handle),
        links=tuple(_link(handle, number) for number, up in enumerate(states) if up),
        links_answering=sum(state is not None for state in states) or _no_links(handle),
        links_present=small_field(handle, pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT),
    )


def _chassis_serial(handle: object) -> str:
    info = pynvml.c_nvmlPlatformInfo_v2_t()
    if optional(pynvml.nvmlDeviceGetPlatformInfo, handle, ctypes.byref(info)) is None:
        info.version = pynvml.nvmlPlatformInfo_v1  # Older drivers call the same layout version 1.
        pynvml.nvmlDeviceGetPlatformInfo(handle, ctypes.byref(info))
    return str(info.chassisSerialNumber)


def _profiles(handle: object, gpu_mib: int) -> Iterator[PartitionProfile]:
    for index in range(len(PROFILE_SUFFIXES)):
        if info := optional(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, index, 1):
            resources = {
                "multiprocessors": info.multiprocessorCount,
                "copy-engines": info.copyEngineCount,
                "decoders": info.decoderCount,
                "encoders": info.encoderCount,
                "jpeg-engines": info.jpegCount,
                "ofa-engines": info.ofaCount,
            }
            name = profile_name(index, info.sliceCount, info.memorySizeMB, gpu_mib)
            sizes = info.memorySizeMB, info.sliceCount, info.instanceCount
            yield PartitionProfile(name, info.id, *sizes, resources, *_placements(handle, info.id))


def _placements(handle: object, profile_id: int) -> tuple[tuple[int, ...], int]:
    found = (pynvml.c_nvmlGpuInstancePlacement_t * _MAX_PLACEMENTS)()
    count = ctypes.c_uint(_MAX_PLACEMENTS)
    query = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    if optional(query, handle, profile_id, found, ctypes.byref(count)) is None:
        return (), 0
    return tuple(placement.start for placement in found[: count.value]), found[0].size


def _firmware(handle: object) -> dict[str, str]:
    queries = {
        "vbios": pynvml.nvmlDeviceGetVbiosVersion,
        "inforom": pynvml.nvmlDeviceGetInforomImageVersion,
        "gsp": pynvml.nvmlDeviceGetGspFirmwareVersion,
    }
    return {part: version for part, query in queries.items() if (version := known(optional(query, handle)))}


def _power(handle: object) -> PowerLimits:
    milliwatts = (
        *(optional(pynvml.nvmlDeviceGetPowerManagementLimitConstraints, handle) or (None, None)),
        optional(pynvml.nvmlDeviceGetPowerManagementLimit, handle),
        optional(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle),
    )
    return PowerLimits(*((limit or 0) // 1000 or None for limit in milliwatts))


def small_field(handle: object, number: int) -> int | None:
    """Read a field with a small 32-bit value, whose sign comes out right whatever type NVML gives it."""
    values = optional(pynvml.nvmlDeviceGetFieldValues, handle, [number])
    return int(values[0].value.siVal) if values and values[0].nvmlReturn == pynvml.NVML_SUCCESS else None


def fabric_setback(handle: object) -> FabricRegistration | None:
    """Return the state of the GPU's fabric registration, or None if it succeeded or there is no fabric.

    A GPU with no fabric refuses the query, or answers with the state "not supported".
    """
    info = _fabric_info(handle)
    if not info:
        return None
    # The status is meaningless until the registration has completed.
    if info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return None if info.status == pynvml.NVML_SUCCESS else FabricRegistration.FAILED
    return _UNFINISHED.get(info.state)


def _fabric_clique(handle: object) -> str | None:
    info = _fabric_info(handle)
    if not info:
        return None
    formed = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status == 0
    cluster = UUID(bytes=bytes(info.clusterUuid))
    return f"{cluster}.{info.cliqueId}" if formed and cluster.int else None


def _fabric_info(handle: object) -> Any:
    for query, info in (
        (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v2_t()),
        (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if optional(query, handle, ctypes.byref(info)) is not None:
            return info
    return None


def _link(handle: object, number: int) -> NvLink:
    kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, number)
    remote = optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, number)
    address = pci_address(remote.busId if remote else "")
    return NvLink(
        number, kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH, None if address == _HIDDEN else address
    )


def _no_links(handle: object) -> int | None:
    """Return 0 if the GPU says that it has no NVLinks. After any other failure the count is unknown."""
    try:
        pynvml.nvmlDeviceGetNvLinkState(handle, 0)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT):
            return 0
    return None
