"""Validates NVIDIA GPUs from inside a container that was given some."""

import random
import subprocess
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.validation_stages import (
    INJECTION_STAGE,
    PEER_TO_PEER_STAGE,
    RDMA_STAGE,
    Check,
    MissingDeviceNodes,
    StageSkipped,
)
from gpuyard.vendors.nvidia.hardware import rdma
from gpuyard.vendors.nvidia.hardware.cuda import WORDS, Cuda, Device


def checks(dev: Path, count: int, linked: Sequence[Sequence[str]]) -> Mapping[str, Check]:
    nodes = sorted(dev.glob("nvidia[0-9]*"))
    devices: list[Device] = []  # The stage `cuda` fills it for the later stages.

    def injection() -> str:
        if not (nodes and (dev / "nvidiactl").exists()):
            raise MissingDeviceNodes("the container has no NVIDIA device node")
        Cuda()  # This raises if libcuda cannot be loaded.
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise GpuyardError(f"nvidia-smi failed: {' '.join((done.stdout + done.stderr).split())}")
        return f"it has {', '.join(node.name for node in nodes)}, libcuda and nvidia-smi"

    def kernel() -> str:
        devices.extend(Cuda().devices())
        # A process sees one MIG instance at most.
        if len(devices) < (1 if (dev / "nvidia-caps").exists() else len(nodes)):
            raise GpuyardError(f"CUDA sees {len(devices)} of {len(nodes)} GPUs")
        for device in devices:
            words = _random_words()
            device.write(words)
            device.mix()
            wanted = array("I", ((word * 3 + index) % 2**32 for index, word in enumerate(words)))
            _compare(device.read(), wanted, f"a kernel on {device.address}")
        return f"a kernel gave the right result on {', '.join(device.address for device in devices)}"

    def peers() -> str:
        groups = [[device for device in devices if device.address in group] for group in linked]
        pairs = [
            (group[n - 1], device) for group in groups if len(group) > 1 for n, device in enumerate(group)
        ]
        if not pairs:
            raise StageSkipped("no two of its GPUs are linked")
        for source, target in pairs:
            words = _random_words()
            source.write(words)
            source.read()  # Reading waits until the write has finished.
            target.copy_from(source)
            _compare(target.read(), words, f"a copy from {source.address} to {target.address}")
        return f"{len(pairs)} copies between linked GPUs arrived whole"

    return {
        INJECTION_STAGE: injection,
        "cuda": kernel,
        PEER_TO_PEER_STAGE: peers,
        RDMA_STAGE: lambda: rdma.register(dev, devices),
    }


def _random_words() -> "array[int]":
    return array("I", random.randbytes(WORDS * 4))


def _compare(found: "array[int]", wanted: "array[int]", what: str) -> None:
    if wrong := sum(one != other for one, other in zip(found, wanted, strict=True)):
        raise GpuyardError(f"{what} got {wrong} of {WORDS} words wrong")
