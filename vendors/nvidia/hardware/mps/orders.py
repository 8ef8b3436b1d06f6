"""The agent's side of MPS. It writes order files, which `supervisor` carries out in each claim's MPS pod.

    <claim UID>/shm                 the /dev/shm of the daemons and their clients
    <claim UID>/attended            locked while the MPS pod runs
    <claim UID>/<group>/order.json  the daemon's settings; locked while a daemon serves with them
    <claim UID>/<group>/error       why no daemon serves
    <claim UID>/<group>/refusal     a setting that this driver's daemon refuses, so that waiting is useless
    <claim UID>/<group>/pipe        where clients find the daemon

Locks are used because a lock, unlike a file that says "ready", disappears with its process.

Workloads talk to the daemons, so the pod is untrusted. Each folder that it can write to is a mount point,
which it cannot replace, and the agent follows no link in them.
"""

import asyncio
import fcntl
import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.container_edits import ContainerEdits, DeviceNode, Mount
from gpuyard.domain.device_config import MPS_FOLDER, MPS_POD_FOLDER, MpsConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.hardware.host import Host, list_names
from gpuyard.vendors.nvidia.hardware.driver.device_nodes import gpu_nodes, shared_nodes

VERSION = 1
ORDER = "order.json"
ATTENDED = "attended"
ERROR = "error"
PIPE = "pipe"
SHM = "shm"
REFUSAL = "refusal"
NODES = "nodes"
"""The key in an order that lists the device nodes which its daemon needs."""
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"

_IN_CONTAINER = "/tmp/nvidia-mps"
_VOLTA = 7.0
# The wait for a daemon, as a multiple of the driver's timeout. It fits within the kubelet's 45 s.
_START_TIMEOUTS = 3
_POLL_SECONDS = 0.05
_MAX_FILE_BYTES = 65536
# For an earlier release's MPS pod, the kubelet creates the claim's folder a moment before the pod runs.
_UNATTENDED_SECONDS = 60


class MpsOrders:
    """NVIDIA's implementation of `MpsDaemons`."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._folder = host.path(MPS_FOLDER)

    async def start(self, claim: str, group: int, gpus: Sequence[Gpu], mps: MpsConfig) -> None:
        order = _order(gpus, mps)
        folder = self._folder / claim / str(group)
        self._make_folders(claim, group)
        if _stored_order(folder) != order:
            for name in (ERROR, REFUSAL, f".{ORDER}"):
                (folder / name).unlink(missing_ok=True)
            fresh = folder / f".{ORDER}"
            with fresh.open("x") as file:
                json.dump(order | {NODES: list(map(asdict, self._nodes(gpus)))}, file)
            fresh.replace(folder / ORDER)
        with _open(folder / ORDER) as stored:
            await _wait_for(lambda: _is_locked(stored) or _read(folder / REFUSAL), self._start_seconds)
            if _is_locked(stored):
                return
        if refusal := _read(folder / REFUSAL):
            raise GpuyardError(
                f"MPS of driver {gpus[0].driver_version} cannot serve this claim: {refusal:.500}"
            )
        why = _read(folder / ERROR) or (
            "its pod, which gpuyard's controller makes, does not run yet; see the policy's condition MPSReady"
        )
        raise GpuyardError(f"the MPS daemon has not started: {why:.500}")

    async def wait_for_orders(self, claim: str) -> None:
        if not await _wait_for(lambda: _orders(self._folder / claim), self._start_seconds):
            raise GpuyardError(f"no pod has asked for the MPS daemon of the claim with UID {claim} yet")

    def pod_edits(self, claim: str, groups: Mapping[int, Sequence[Gpu]]) -> ContainerEdits:
        """Also create the folders to mount, as the pod's container may restart before the next prepare."""
        for group in groups:
            self._make_folders(claim, group)
        folder = self._folder / claim
        inside = ATTENDED, *(name for group in groups for name in (str(group), f"{group}/{PIPE}"))
        mounts = (
            Mount(self._host.runtime_path(folder), MPS_POD_FOLDER),
            *(Mount(self._host.runtime_path(folder / n), f"{MPS_POD_FOLDER}/{n}", True) for n in inside),
            Mount(self._host.runtime_path(folder / SHM), "/dev/shm", True),
        )
        return ContainerEdits(self._nodes([gpu for gpus in groups.values() for gpu in gpus]), mounts)

    @property
    def _start_seconds(self) -> float:
        return self._host.driver_timeout * _START_TIMEOUTS

    def _make_folders(self, claim: str, group: int) -> None:
        folder = self._folder / claim
        for name, mode in ((str(group), 0o755), (f"{group}/{PIPE}", 0o755), (SHM, 0o1777)):
            (folder / name).mkdir(parents=True, exist_ok=True)
            # A daemon that runs may have opened its pipe folder further, to its servers' users.
            if (folder / name).stat().st_mode & mode != mode:
                (folder / name).chmod(mode)
        if not (folder / ATTENDED).exists():
            (folder / ATTENDED).touch()

    def _nodes(self, gpus: Sequence[Gpu]) -> tuple[DeviceNode, ...]:
        nodes = [*shared_nodes(self._host), *(node for gpu in gpus for node in gpu_nodes(self._host, gpu))]
        # An MPS server only computes, so it has no use for the GPUs' DRM nodes.
        return tuple(node for node in dict.fromkeys(nodes) if node.path.startswith("/dev/nvidia"))

    async def stop_all_except(self, claims: Collection[str]) -> None:
        for folder in [self._folder / name for name in list_names(self._folder) if name not in claims]:
            for path in _orders(folder):
                with suppress(OSError), _open(path) as file:
                    path.unlink()
                    await _wait_for(lambda: not _is_locked(file), self._host.driver_timeout)
            if _is_abandoned(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def edits(self, claim: str, group: int) -> ContainerEdits:
        folder = self._folder / claim
        paths = {folder / str(group) / PIPE: _IN_CONTAINER, folder / SHM: "/dev/shm"}
        mounts = (Mount(self._host.runtime_path(path), name, True) for path, name in paths.items())
        return ContainerEdits(mounts=tuple(mounts), env=(f"{PIPE_VARIABLE}={_IN_CONTAINER}",))


def _order(gpus: Sequence[Gpu], mps: MpsConfig) -> dict[str, object]:
    uuids = [(gpu.partition.uuid if gpu.partition else gpu.uuid) or "" for gpu in gpus]
    if mps.multi_user and any(float(gpu.compute_capability or 0) < _VOLTA for gpu in gpus):
        raise GpuyardError("sharing.mpsConfig.multiUser needs a GPU of compute capability 7.0 or later")
    commands = list(_commands(uuids, mps))
    devices = list(dict.fromkeys(uuids))
    return {"version": VERSION, "devices": devices, "multiUser": mps.multi_user, "commands": commands}


def _stored_order(folder: Path) -> dict[str, object] | None:
    """Return the stored order without its nodes, which an earlier release did not write.

    To replace an order restarts its daemon and ends the clients' work, which an upgrade must not do.
    """
    with suppress(ValueError, RecursionError):
        if isinstance(order := json.loads(_read(folder / ORDER)), dict):
            return {key: value for key, value in order.items() if key != NODES}
    return None


def _commands(uuids: Sequence[str], mps: MpsConfig) -> Iterator[str]:
    """Yield the daemon's commands. Of what the claim wrote, only numbers get into them."""
    named = {key: uuid for position, uuid in enumerate(uuids) for key in (str(position), uuid)}
    if unknown := mps.device_memory_mib.keys() - named.keys():
        raise GpuyardError(
            f"sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit has the key {min(unknown)!r:.80}, "
            "which is neither the UUID nor the position of one of its devices"
        )
    if mps.thread_percentage is not None:
        yield f"set_default_active_thread_percentage {mps.thread_percentage}"
    limits = dict.fromkeys(uuids, mps.memory_mib)
    limits |= {named[key]: mib for key, mib in mps.device_memory_mib.items()}
    for uuid, mib in limits.items():
        if mib:
            yield f"set_default_device_pinned_mem_limit {uuid} {mib}M"


def _orders(folder: Path) -> list[Path]:
    return list(folder.glob(f"[0-9]*/{ORDER}"))


def _open(path: Path) -> IO[bytes]:
    """Open a regular file, without following a link to the agent's own files or waiting on a FIFO."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} is not a regular file")
    return os.fdopen(descriptor, "rb")


def _read(path: Path) -> str:
    with suppress(OSError), _open(path) as file:
        return file.read(_MAX_FILE_BYTES).decode(errors="replace").strip()
    return ""


def _is_abandoned(folder: Path) -> bool:
    with suppress(OSError), _open(folder / ATTENDED) as file:
        return not _is_locked(file)
    with suppress(OSError):
        return time.time() - folder.stat().st_mtime > _UNATTENDED_SECONDS
    return False


def _is_locked(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


async def _wait_for(condition: Callable[[], object], seconds: float) -> bool:
    """Wait until the condition holds or the time is up, and return whether it holds."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110 - another process changes it
        await asyncio.sleep(_POLL_SECONDS)
    return bool(condition())
