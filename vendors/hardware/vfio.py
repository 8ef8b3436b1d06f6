"""Moves a GPU between its vendor's kernel driver and VFIO, and lists the device nodes of a GPU on VFIO."""

import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.container_edits import DeviceNode
from gpuyard.domain.device_config import VfioNodes
from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.hardware import pci
from gpuyard.vendors.hardware.host import Host, list_names, read_int, read_text

GENERIC = "vfio-pci"

_DRIVERS = "/sys/bus/pci/drivers"
_NOT_LOADED = "the driver {0} is not loaded: run `modprobe {0}` on the node"
_BRIDGE = 0x0604
_POLL_SECONDS = 0.02
# A process that has just been killed takes a moment to close its files.
_LINGER_SECONDS = 2


def nodes(host: Host, gpu: Gpu, wanted: VfioNodes) -> tuple[DeviceNode, ...]:
    """Return the wanted VFIO device nodes of a GPU that is bound to VFIO."""
    places = _node_locations(host, gpu)
    if missing := [str(flag.name).lower() for flag in wanted if flag not in places]:
        raise GpuyardError(f"the kernel has made no VFIO {missing[0]} node for {gpu.address}")
    return tuple(pci.device_node(*places[flag]) for flag in wanted)


def device_paths(host: Host, gpu: Gpu) -> list[str]:
    """Return the paths of the VFIO nodes that belong to this GPU alone."""
    return [
        path
        for flag, (path, _) in _node_locations(host, gpu).items()
        if flag & (VfioNodes.GROUP | VfioNodes.DEVICE)
    ]


def passthrough_blocker(host: Host, gpu: Gpu) -> str | None:
    """Return why the GPU cannot be passed through, as far as that is quick to tell."""
    if not (pci.folder(host, gpu.address) / "iommu_group").exists():
        return f"{gpu.address} is in no IOMMU group; turn the IOMMU on"
    for peer in pci.iommu_group_peers(host, gpu.address):
        if pci.is_display(host, peer):
            return f"{peer} shares the IOMMU group of {gpu.address}, and is a GPU too"
        bound = pci.driver(host, peer)
        is_bridge = (read_int(pci.folder(host, peer) / "class", 16) or 0) >> 8 == _BRIDGE
        if bound and bound != "pci-stub" and "vfio" not in bound and not is_bridge:
            return f"{peer} shares the IOMMU group of {gpu.address}, and is bound to {bound}"
    loaded = any("vfio" in name for name in list_names(host.path(_DRIVERS)))
    return None if loaded else _NOT_LOADED.format(GENERIC)


def choose_driver(host: Host, gpu: Gpu, preferred: str | None = None) -> str:
    """Return the VFIO driver to bind the GPU to, or raise why it cannot be passed through.

    This changes nothing on the host.
    """
    folder = pci.folder(host, gpu.address)
    if (folder / "virtfn0").exists():
        raise GpuyardError(f"{gpu.address} has virtual functions")
    if reason := passthrough_blocker(host, gpu):
        raise GpuyardError(reason)
    loaded = {name.replace("-", "_"): name for name in list_names(host.path(_DRIVERS))}
    names = (preferred, GENERIC) if preferred else (_variant_driver(host, folder) or GENERIC,)
    for name in names:
        if driver := loaded.get(name.replace("-", "_")):
            return driver
    raise GpuyardError(_NOT_LOADED.format(names[-1]))


def processes_using(host: Host, paths: Collection[str]) -> dict[int, str]:
    """Return the names of the host's processes that have any of these device nodes open, by PID."""

    def links(pid: str) -> Iterator[str]:
        descriptors = host.path("/proc") / pid / "fd"
        for number in list_names(descriptors):
            with suppress(OSError):
                yield os.readlink(f"{descriptors}/{number}").removesuffix(" (deleted)")  # noqa: PTH115

    pids = [name for name in list_names(host.path("/proc")) if name.isdecimal()] if paths else []
    # A driver container has the same nodes under its own root.
    found = [pid for pid in pids if any(link.endswith(tuple(paths)) for link in links(pid))]
    return {int(pid): read_text(host.path("/proc") / pid / "comm") or "" for pid in found}


def rebind(host: Host, gpu: Gpu, drivers: Sequence[str]) -> None:
    """Bind the GPU to the first of `drivers` that accepts it, or else back to its old driver. This blocks."""
    before = pci.driver(host, gpu.address)
    if before in drivers:
        return None
    loaded = [name for name in drivers if host.path(f"{_DRIVERS}/{name}").is_dir()]
    if not loaded:
        raise GpuyardError(f"the driver {' or '.join(drivers)} is not loaded")
    _wait_until_closed(host, gpu)
    if before:
        _request(host, gpu.address, before, "unbind")
    for name in loaded:
        try:
            return _bind(host, gpu.address, name)
        except GpuyardError as error:
            failure = error
    with suppress(GpuyardError):
        if before:
            _bind(host, gpu.address, before)
    raise GpuyardError(f"{failure}; it is now bound to {pci.driver(host, gpu.address) or 'no driver'}")


def _wait_until_closed(host: Host, gpu: Gpu) -> None:
    """Raise unless the GPU is soon closed. Unbinding an open GPU would block in the kernel for ever."""
    paths = {
        *gpu.nodes,
        *pci.drm_paths(host, gpu.address),
        *(device_paths(host, gpu) if gpu.pci.on_vfio else ()),
    }
    deadline = time.monotonic() + min(_LINGER_SECONDS, host.driver_timeout)
    while found := processes_using(host, paths):
        if time.monotonic() > deadline:
            names = ", ".join(f"{name!r} (PID {pid})" for pid, name in sorted(found.items())[:5])
            raise GpuyardError(f"{gpu.address} is open in {names}")
        time.sleep(_POLL_SECONDS * 5)


def _bind(host: Host, address: str, driver: str) -> None:
    _write(pci.folder(host, address) / "driver_override", driver if "vfio" in driver else "\n")
    _request(host, address, driver, "bind")


def _request(host: Host, address: str, driver: str, verb: str) -> None:
    """Ask a driver to bind or unbind the device, and wait until it has."""
    _write(host.path(f"{_DRIVERS}/{driver}/{verb}"), address)
    deadline = time.monotonic() + host.driver_timeout
    while pci.driver(host, address) != (driver if verb == "bind" else None):  # A probe may be asynchronous.
        if time.monotonic() > deadline:
            raise GpuyardError(f"{driver} did not {verb} {address}")
        time.sleep(_POLL_SECONDS)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text)
    except OSError as error:
        raise GpuyardError(f"cannot write to {path.parent.name}/{path.name}: {error.strerror}") from None


def _variant_driver(host: Host, folder: Path) -> str | None:
    """Return the VFIO module that the kernel has for this very model, as for a Grace superchip."""
    modalias = read_text(folder / "modalias")
    release = read_text(host.path("/proc/sys/kernel/osrelease"))
    with (
        suppress(OSError),
        host.path(f"/lib/modules/{release}/modules.alias").open(errors="replace") as table,
    ):
        for words in (line.split() for line in table if line.startswith("alias vfio_pci:v0")):
            if len(words) == 3 and fnmatchcase(f"vfio_{modalias}", words[1]):
                return words[2]
    return None


def _node_locations(host: Host, gpu: Gpu) -> dict[VfioNodes, tuple[str, Path]]:
    """Return each VFIO node's path, and the sysfs folder that has its device number."""
    found = {
        VfioNodes.CONTAINER: ("/dev/vfio/vfio", host.path("/sys/class/misc/vfio")),
        VfioNodes.IOMMUFD: ("/dev/iommu", host.path("/sys/class/misc/iommu")),
    }
    if iommu := gpu.pci.iommu:
        found[VfioNodes.GROUP] = f"/dev/vfio/{iommu.group}", host.path(f"/sys/class/vfio/{iommu.group}")
    folder = pci.folder(host, gpu.address) / "vfio-dev"
    for name in list_names(folder):
        found[VfioNodes.DEVICE] = f"/dev/vfio/devices/{name}", folder / name
    return found
