"""Validates Intel GPUs from inside a container that was given some."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import MIB
from gpuyard.domain.validation_stages import INJECTION_STAGE, Check, MissingDeviceNodes
from gpuyard.vendors.intel.hardware.drm import device_memory
from gpuyard.vendors.intel.profile.upstream import KERNEL_DRIVERS


def checks(dev: Path, count: int, linked: Sequence[Sequence[str]]) -> Mapping[str, Check]:
    # Another vendor's GPU may have a render node too.
    nodes = [node for node in sorted(dev.glob("dri/renderD*")) if _driver(node) in (None, *KERNEL_DRIVERS)]

    def injection() -> str:
        if len(nodes) < count:
            raise MissingDeviceNodes(f"the container has {len(nodes)} render nodes, and not {count}")
        return f"it has {', '.join(node.name for node in nodes)}"

    def query() -> str:
        return ", ".join(f"{node.name} has {_memory(node) // MIB} MiB of its own" for node in nodes)

    return {INJECTION_STAGE: injection, "device-query": query}


def _driver(node: Path) -> str | None:
    with suppress(OSError):
        return Path("/sys/class/drm", node.name, "device/driver").readlink().name
    return None


def _memory(node: Path) -> int:
    """Return the GPU's memory in bytes.

    If sysfs does not name the driver, try each: a wrong query is refused.
    """
    known = _driver(node)
    for driver in [known] if known else KERNEL_DRIVERS:
        try:
            return device_memory(node, driver).total
        except OSError as error:
            reason = error.strerror or str(error)
    raise GpuyardError(f"{node.name} does not answer: {reason}")
