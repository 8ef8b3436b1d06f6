"""The few calls of CUDA's driver API that validation needs. They run only in a validation pod."""

import ctypes
from array import array
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.pci import pci_address

# The driver compiles this kernel for any GPU from Maxwell on. For each i: words[i] = words[i] * 3 + i.
PTX = b"""
.version 4.1
.target sm_50
.address_size 64

.visible .entry mix(.param .u64 words)
{
    .reg .b32 %block, %width, %thread, %index, %word;
    .reg .b64 %base, %offset;

    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %width, %thread;
    ld.param.u64 %base, [words];
    cvta.to.global.u64 %base, %base;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %base, %base, %offset;
    ld.global.u32 %word, [%base];
    mad.lo.u32 %word, %word, 3, %index;
    st.global.u32 [%base], %word;
    ret;
}
"""
THREADS = 256
BLOCKS = 256
WORDS = THREADS * BLOCKS
BYTES = WORDS * 4

_DMA_BUF = 1


class Cuda:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def call(self, name: str, *arguments: object) -> None:
        try:
            code = getattr(self._library, name)(*arguments)
        except AttributeError:
            raise GpuyardError(f"this driver has no {name}") from None
        if code:
            text = c_char_p()
            self._library.cuGetErrorName(code, byref(text))
            raise GpuyardError(f"{name} failed: {(text.value or str(code).encode()).decode()}")

    def devices(self) -> list["Device"]:
        self.call("cuInit", 0)
        count = c_int()
        self.call("cuDeviceGetCount", byref(count))
        return [Device(self, ordinal) for ordinal in range(count.value)]


class Device:
    """A CUDA device, with one buffer of `WORDS` 32-bit words in its memory."""

    def __init__(self, cuda: Cuda, ordinal: int) -> None:
        self._cuda = cuda
        self._handle = c_int()
        self._context = c_void_p()
        self.buffer = c_uint64()
        cuda.call("cuDeviceGet", byref(self._handle), ordinal)
        bus_id = ctypes.create_string_buffer(32)
        cuda.call("cuDeviceGetPCIBusId", bus_id, len(bus_id), self._handle)
        self.address = pci_address(bus_id.value.decode()) or str(ordinal)
        cuda.call("cuDevicePrimaryCtxRetain", byref(self._context), self._handle)
        self._call("cuMemAlloc_v2", byref(self.buffer), c_size_t(BYTES))

    def write(self, words: "array[int]") -> None:
        self._call("cuMemcpyHtoD_v2", self.buffer, words.tobytes(), c_size_t(BYTES))

    def read(self) -> "array[int]":
        self._call("cuCtxSynchronize")
        copy = ctypes.create_string_buffer(BYTES)
        self._call("cuMemcpyDtoH_v2", copy, self.buffer, c_size_t(BYTES))
        return array("I", copy.raw)

    def mix(self) -> None:
        """Run the kernel in `PTX` on the buffer."""
        module = c_void_p()
        kernel = c_void_p()
        self._call("cuModuleLoadData", byref(module), PTX)
        self._call("cuModuleGetFunction", byref(kernel), module, b"mix")
        parameters = (c_void_p * 1)(ctypes.addressof(self.buffer))
        self._call("cuLaunchKernel", kernel, BLOCKS, 1, 1, THREADS, 1, 1, 0, None, parameters, None)

    def copy_from(self, peer: "Device") -> None:
        """Copy the peer's buffer directly. Without peer access, CUDA would silently copy through the host."""
        able = c_int()
        self._call("cuDeviceCanAccessPeer", byref(able), self._handle, peer._handle)
        if not able.value:
            raise GpuyardError(f"{self.address} cannot reach {peer.address}, though they are linked")
        self._call("cuCtxEnablePeerAccess", peer._context, c_uint(0))
        self._call("cuMemcpyPeer", self.buffer, self._context, peer.buffer, peer._context, c_size_t(BYTES))

    def dma_buf(self) -> int:
        """Return a dma-buf file descriptor for the buffer."""
        descriptor = c_int()
        self._call(
            "cuMemGetHandleForAddressRange",
            byref(descriptor),
            self.buffer,
            c_size_t(BYTES),
            _DMA_BUF,
            c_uint64(0),
        )
        return descriptor.value

    def select(self) -> None:
        self._cuda.call("cuCtxSetCurrent", self._context)

    def _call(self, name: str, *arguments: object) -> None:
        self.select()
        self._cuda.call(name, *arguments)
