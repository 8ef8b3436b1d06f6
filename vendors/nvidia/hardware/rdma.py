"""Checks GPUDirect RDMA by having each RDMA NIC map each GPU's memory. No data is sent."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.validation_stages import StageSkipped
from gpuyard.vendors.hardware.host import list_names
from gpuyard.vendors.nvidia.hardware.cuda import BYTES, Device

# Local write, remote write and remote read.
_ACCESS = 0b111


def register(dev: Path, gpus: Sequence[Device]) -> str:
    if not any(dev.glob("infiniband/uverbs*")):
        nics = list_names(Path("/sys/class/infiniband"))
        raise StageSkipped(
            "the pod has none of the node's NICs; set validation.rdmaResource"
            if nics
            else "the node has no RDMA NIC"
        )
    try:
        verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
    except OSError:
        raise StageSkipped("the image has no libibverbs") from None
    for name in ("ibv_open_device", "ibv_alloc_pd", "ibv_reg_mr", "ibv_reg_dmabuf_mr"):
        with suppress(AttributeError):
            getattr(verbs, name).restype = c_void_p
    domains = dict(_domains(verbs))
    if not domains:
        raise GpuyardError("libibverbs can open no NIC")
    for name, domain in domains.items():
        for gpu in gpus:
            region = _region(verbs, domain, gpu)
            if not region:
                why = os.strerror(ctypes.get_errno())
                raise GpuyardError(
                    f"{name} cannot map the memory of {gpu.address} ({why}); is nvidia-peermem loaded?"
                )
            verbs.ibv_dereg_mr(c_void_p(region))
    return f"{', '.join(domains)} can map the memory of each GPU"


def _domains(verbs: ctypes.CDLL) -> Iterator[tuple[str, c_void_p]]:
    """Yield the name and a protection domain of each NIC that can be opened."""
    verbs.ibv_get_device_list.restype = POINTER(c_void_p)
    verbs.ibv_get_device_name.restype = c_char_p
    count = c_int()
    found = verbs.ibv_get_device_list(byref(count))
    for nic in map(c_void_p, found[: count.value] if found else ()):
        if (context := verbs.ibv_open_device(nic)) and (domain := verbs.ibv_alloc_pd(c_void_p(context))):
            yield verbs.ibv_get_device_name(nic).decode(), c_void_p(domain)


def _region(verbs: ctypes.CDLL, domain: c_void_p, gpu: Device) -> int | None:
    """Register the GPU's buffer with a NIC, through nvidia-peermem or else through dma-buf."""
    gpu.select()
    region: int | None = verbs.ibv_reg_mr(domain, gpu.buffer, c_size_t(BYTES), _ACCESS)
    with suppress(GpuyardError, AttributeError):
        region = region or verbs.ibv_reg_dmabuf_mr(
            domain, c_uint64(0), c_size_t(BYTES), gpu.buffer, gpu.dma_buf(), _ACCESS
        )
    return region
